"""Definition and output of simulated cohorts."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from daskgen.dataset.store_builder import build_store
from daskgen.engine.checkpoint import hash_inputs
from daskgen.errors import check_choice, check_range
from daskgen.io.formats.bgzf import FASTEST_LEVEL
from daskgen.io.location import Location, StorageOptions
from daskgen.io.records import GenotypeHeader, VariantRecords
from daskgen.simulate.design import PLATFORMS, CohortDesign, draw_samples
from daskgen.simulate.genotypes import GenomeSegment, split_genome
from daskgen.simulate.vcf import write_vcf

_PARTITION_CALLS = 2**30
_ROWS_BYTES = 2**23

_WORKLOADS: dict[str, dict[str, Any]] = {
    "sequence": {"n_samples": 2_504, "n_variants": 2_000_000, "kind": "sequence"},
    "array": {"n_samples": 10_000, "n_variants": 100_000},
    "biobank": {"n_samples": 200_000, "n_variants": 50_000, "related_fraction": 0.1},
}


class Cohort(CohortDesign):
    """A simulated cohort. It holds the arguments of `cohort`, and generates calls when written."""

    @property
    def samples(self) -> pd.DataFrame:
        """The true ancestry and family of each sample, indexed by ID.

        Columns are `population` (the largest ancestry component), the fractions `ancestry_1`,
        `ancestry_2`, ..., `family` (the ID of its first member), and the IDs of the `father` and
        `mother`, which are missing except for children.
        """
        ancestry, population, members = draw_samples(self)
        ids = np.array(self.sample_id, object)
        family = ids.copy()
        family[members] = ids[members[:, :1]]
        parents = np.full((self.n_samples, 2), None)
        parents[members[:, 2:]] = ids[members[:, None, :2]]
        columns = {
            "population": [f"P{index + 1}" for index in population],
            **{f"ancestry_{index + 1}": fractions for index, fractions in enumerate(ancestry.T)},
            "family": family,
            "father": parents[:, 0],
            "mother": parents[:, 1],
        }
        return pd.DataFrame(columns, index=pd.Index(ids, name="sample_id"))

    def to_vcf(
        self,
        path: str | Path,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
        *,
        level: int | None = None,
    ) -> None:
        """Write the calls as a BGZF-compressed VCF, in parallel.

        Parameters
        ----------
        path
            A path ending in `.gz` or `.bgz`, in a directory that the workers can write to.
        overwrite
            Whether to replace an existing file.
        storage_options
            Options for fsspec, if `path` is a URL.
        level
            The compression level, from 0 to 9 (bgzip uses 6). The default is the fastest, as in
            `export`.
        """
        if level is not None:
            check_range("level", level, 0, 9, integer=True)
        file = Location.from_path(path, storage_options)
        write_vcf(self, file, overwrite, FASTEST_LEVEL if level is None else level)

    def to_store(
        self, store: str | Path, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the store that ingesting the VCF would produce, without generating the text.

        Parameters
        ----------
        store
            The directory or URL to write. Open it with `daskgen.open_store`.
        overwrite
            Whether to replace an existing store.
        storage_options
            Options for fsspec, if `store` is a URL.
        """
        header = GenotypeHeader(
            self.sample_id, {contig.name: contig.length for contig in self.contigs}
        )
        partitions = [
            partial(_iter_rows, segment) for segment in split_genome(self, _PARTITION_CALLS)
        ]
        build_store(
            store,
            header,
            partitions,
            overwrite=overwrite,
            fingerprint=hash_inputs(self),
            storage_options=storage_options,
        )


def _iter_rows(segment: GenomeSegment) -> Iterator[VariantRecords]:
    for batch in segment.iter_batches(_ROWS_BYTES):
        yield VariantRecords.from_biallelic(**batch._asdict())


def cohort(
    n_samples: int,
    n_variants: int,
    *,
    kind: str = "array",
    seed: int = 0,
    missing_rate: float | None = None,
    n_populations: int = 6,
    n_contigs: int = 22,
    related_fraction: float = 0.0,
) -> Cohort:
    """Define a simulated cohort of admixed samples, with linkage disequilibrium (LD).

    Parameters
    ----------
    n_samples, n_variants
        The cohort's size. Every variant is a biallelic SNP.
    kind
        "array": unphased, with MAF from 2% to 50%. "sequence": phased; half of the variants are
        singletons, and a tenth have MAF above 5%.
    seed
        The random seed. The calls do not depend on the number of threads or workers.
    missing_rate
        The fraction of missing calls; by default 0.005 for "array" and 0 for "sequence".
    n_populations
        The number of ancestral populations, which give `n_populations` - 1 informative principal
        components.
    n_contigs
        The number of autosomes, from 1 to 22.
    related_fraction
        The fraction of samples in families of two parents and two children.

    Returns
    -------
    Cohort
        The definition, to write with `to_store` or `to_vcf`.

    Raises
    ------
    DaskgenError
        If `kind` is unknown, or another argument is out of range.

    Examples
    --------
    >>> dg.simulate.cohort(50, 300, seed=1).to_store("small.vcz")
    >>> dg.open_store("small.vcz").call_genotype.shape
    (300, 50, 2)
    """
    check_choice("kind", kind, PLATFORMS)
    if missing_rate is None:
        missing_rate = PLATFORMS[kind].missing_rate
    return Cohort(
        n_samples, n_variants, kind, seed, missing_rate, n_populations, n_contigs, related_fraction
    )


def workload(name: str) -> Cohort:
    """Define one of the benchmark cohorts.

    Parameters
    ----------
    name
        "sequence" (2,504 samples x 2,000,000 variants), "array" (10,000 x 100,000) or
        "biobank" (200,000 x 50,000 array variants, with a tenth of the samples in families).

    Returns
    -------
    Cohort

    Raises
    ------
    DaskgenError
        If `name` is unknown.

    Examples
    --------
    >>> dg.simulate.workload("array").n_samples
    10000
    """
    check_choice("name", name, _WORKLOADS)
    return cohort(**_WORKLOADS[name])
