"""Sources of SNP batches for pedigree likelihood tasks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.engine.blocks import count_codes
from daskgen.engine.coding import compute_alt_frequency
from daskgen.engine.sources import GenotypeSource, iter_batches
from daskgen.engine.tasks import create_task
from daskgen.errors import DaskgenError
from daskgen.pedigree.evidence import LocusEvidence
from daskgen.pedigree.snp_likelihood import SNP_PENETRANCES, SnpBatch
from daskgen.typing import Array

MIN_ALLELE_FREQUENCY = 1e-5
BATCH_ROWS, _BATCH_CALLS = 1 << 14, 1 << 25


@dataclass(frozen=True, repr=False)
class PedigreeSnpSource:
    """Biallelic codominant markers, either autosomal or X-linked."""

    rows: Array
    source: GenotypeSource
    x_linked: bool
    frequency: Array | None  # None: use the sample frequency
    sample: Array
    is_haploid: Array

    def build_read_task(self, rows: range) -> Delayed:
        """Return a task that produces the batches of the markers in `rows`."""
        row_slice, n_samples = slice(rows.start, rows.stop), self.source.n_samples
        frequency = (
            np.full(len(rows), np.nan) if self.frequency is None else self.frequency[row_slice]
        )
        template = SnpBatch(
            self.rows[row_slice],
            np.empty(0),
            frequency,
            self.x_linked,
            self.sample,
            self.is_haploid,
        )
        size = max(min(BATCH_ROWS, _BATCH_CALLS // n_samples), 1)
        return create_task(
            _SnpBatchReader,
            self.source.read_range(rows),
            template=template,
            n_samples=n_samples,
            size=size,
        )


@dataclass(frozen=True, repr=False)
class _SnpBatchReader:
    blocks: Iterable[Array]
    template: SnpBatch
    n_samples: int
    size: int

    def __iter__(self) -> Iterator[SnpBatch]:
        template = self.template
        for batch_index, packed in enumerate(
            iter_batches(self.blocks, min(self.size, len(template.rows)))
        ):
            row_slice = slice(batch_index * self.size, (batch_index + 1) * self.size)
            sample_frequency = np.nan_to_num(
                compute_alt_frequency(count_codes(packed, self.n_samples)), nan=0.5
            )
            frequency = np.where(
                np.isnan(template.frequency[row_slice]),
                sample_frequency,
                template.frequency[row_slice],
            )
            columns = np.full((8 * packed.shape[1] + 1, len(packed)), 255, np.uint8)
            columns[:-1] = np.ascontiguousarray(packed).view(np.uint8).T
            frequency = frequency.clip(MIN_ALLELE_FREQUENCY, 1 - MIN_ALLELE_FREQUENCY)
            yield replace(
                template, rows=template.rows[row_slice], packed=columns, frequency=frequency
            )


def validate_frequencies(frequencies: Array | xr.Dataset, count: int) -> Array:
    if isinstance(frequencies, xr.Dataset) and "variant_allele_frequency" in frequencies:
        frequencies = 1 - frequencies["variant_allele_frequency"].values[:, 0]
    if not isinstance(frequencies, np.ndarray | xr.DataArray | list):
        actual = type(frequencies).__name__
    elif (values := np.asarray(frequencies)).shape != (count,) or values.dtype.kind not in "fi":
        actual = f"{values.dtype} of shape {values.shape}"
    elif (is_invalid := np.abs(values - 0.5) > 0.5).any():
        actual = str(values[is_invalid][0])
    else:
        return values
    raise DaskgenError(
        f"frequencies must be {count:,} ALT frequencies between 0 and 1, one per variant, in a "
        f"list, an array or a result of allele_frequencies; got {actual}."
    )


def encode_as_snp(evidence: LocusEvidence) -> Array | None:
    """Return each individual's second-allele count; None unless the locus is a codominant SNP."""
    frequencies = evidence.locus.frequencies
    if frequencies.shape != (1, 2) or frequencies.min() < MIN_ALLELE_FREQUENCY:
        return None
    is_same = (evidence.penetrances[:, None] == SNP_PENETRANCES).all(axis=(2, 3))
    return np.r_[is_same.argmax(axis=1), 3][evidence.codes] if is_same.any(axis=1).all() else None
