"""Figures of results: matplotlib Axes, and plotly Figures for the two interactive ones."""

from daskgen.plot.imputation import accuracy_by_frequency
from daskgen.plot.interactive import pca_3d, sample_network
from daskgen.plot.loss_plot import loss
from daskgen.plot.manhattan_plot import manhattan, regional
from daskgen.plot.pca_plot import biplot, pca, scree
from daskgen.plot.pedigree import kinship_comparison, location_scores
from daskgen.plot.power_curves import power
from daskgen.plot.qq_plot import qq
from daskgen.plot.reduction import group_information, group_sizes, partition_test

__all__ = [
    "accuracy_by_frequency",
    "biplot",
    "group_information",
    "group_sizes",
    "kinship_comparison",
    "location_scores",
    "loss",
    "manhattan",
    "partition_test",
    "pca",
    "pca_3d",
    "power",
    "qq",
    "regional",
    "sample_network",
    "scree",
]
