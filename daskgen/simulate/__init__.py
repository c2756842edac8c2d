"""Simulated cohorts, covariates and traits."""

from daskgen.simulate.cohorts import Cohort, cohort, workload
from daskgen.simulate.omics_features import omics
from daskgen.simulate.phenotypes import Trait, covariates, trait
from daskgen.simulate.power_curves import power

__all__ = ["Cohort", "Trait", "cohort", "covariates", "omics", "power", "trait", "workload"]
