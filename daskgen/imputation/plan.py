"""The plan of an imputation: one independent task per window and sample batch."""

from dataclasses import replace
from typing import Any

import xarray as xr
from dask.delayed import Delayed

from daskgen.batching import ceil_div, iter_slices
from daskgen.dataset.alleles import STRANDS
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import check_genotypes, get_contig_ids
from daskgen.engine.resources import get_current_workers
from daskgen.errors import DaskgenError, check_choice, check_range
from daskgen.imputation.matching import merge_sites
from daskgen.imputation.sites import (
    SITE_BYTES,
    WINDOW_FLANK,
    WINDOW_TYPED_VARIANTS,
    ImputationSites,
    ImputationWindow,
    iter_windows,
    read_sites,
)
from daskgen.imputation.tasks import ImputationTile, ReferencePanel, build_window_read_task
from daskgen.log import logger

METHODS = ("auto", "haplotypes", "regression", "als")
BATCH_SAMPLES, _TUNING_SAMPLES = 1024, 128
_MAX_MERGED_BATCHES = 8
WINDOW_ROWS, _WINDOW_ALLELES = 1 << 16, 1 << 28


class ImputationPlan:
    """Validated inputs and options, and factories for the resulting tasks."""

    def __init__(
        self,
        ds: xr.Dataset,
        reference: xr.Dataset | None,
        method: str,
        window_kb: float,
        strand: str,
        seed: int,
    ) -> None:
        check_genotypes(ds)
        check_choice("method", method, METHODS)
        check_choice("strand", strand, STRANDS)
        check_range("window_kb", window_kb, 0, 1e7)
        check_range("seed", seed, 0, 2**63, integer=True)
        self._reference = None if reference is None else ReferencePanel(reference, window_kb)
        is_phased = self._reference is not None and self._reference.is_phased
        if method == "auto":
            method = "haplotypes" if is_phased else "regression"
        if method == "haplotypes" and reference is not None and not is_phased:
            raise DaskgenError(
                "method='haplotypes' needs a phased panel, but reference is unphased. Use "
                "'regression' or 'als'."
            )
        self.source, self.method, self.seed = make_genotype_source(ds), method, seed
        n_panel = 0 if reference is None else reference.sizes["samples"]
        self._max_rows = max(min(WINDOW_ROWS, _WINDOW_ALLELES // max(2 * n_panel, 1)), 1024)
        n_sites = ds.sizes["variants"] + (0 if reference is None else reference.sizes["variants"])
        workers = get_current_workers().reserve_client_memory(
            SITE_BYTES * n_sites, "Imputing", "impute one contig at a time"
        )
        self._batch_size = BATCH_SAMPLES
        self.parameters: dict[str, Any] = {"method": method, "seed": seed}
        if self._reference is None:
            self.sites, self.contigs = read_sites(ds, "The target"), get_contig_ids(ds).tolist()
        else:
            max_window_size = (
                min(self._max_rows, n_sites),
                min(WINDOW_TYPED_VARIANTS + 4 * WINDOW_FLANK, n_sites),
            )
            matching_workers = workers.limit_threads(
                self._estimate_task_bytes(*max_window_size), "Imputing"
            )
            self.sites, self.contigs, counts = merge_sites(
                ds, self._reference, strand, matching_workers
            )
            self.parameters |= {"window_kb": window_kb, "strand": strand, **counts}
        sizes = [
            (len(w.sites), int(w.sites.is_typed.sum())) for w in self.build_windows(self.sites)
        ]
        if reference is None and method == "regression":  # short windows allow larger batches
            self._batch_size *= min(
                max(WINDOW_TYPED_VARIANTS // max(sizes)[0], 1), _MAX_MERGED_BATCHES
            )
        self.workers = workers.limit_threads(
            max(self._estimate_task_bytes(*size) for size in sizes), "Imputing"
        )
        n_samples = self.source.n_samples
        batch_size = 32 * ceil_div(n_samples, 32 * ceil_div(n_samples, self._batch_size))
        self.batches = [range(n_samples)[batch] for batch in iter_slices(n_samples, batch_size)]
        logger.info(f"Imputing {n_samples:,} samples with method {method!r} on {self.workers}.")

    def _estimate_task_bytes(self, n_rows: int, n_typed: int) -> int:
        """Estimate the peak bytes for a window of `n_rows` variants, `n_typed` of them typed."""
        batch_size = min(self._batch_size, self.source.n_samples)
        tile = self.source.read_buffer_bytes + batch_size * (2 * n_rows + 60 * n_typed)
        if self._reference is None:
            return tile
        n_panel = self._reference.n_samples
        model = n_rows * (1000 + n_panel) + 8 * n_typed * n_panel
        return model + max(tile, self._reference.planes.reading_bytes + n_rows * n_panel)

    def build_windows(self, sites: ImputationSites) -> list[ImputationWindow]:
        return list(iter_windows(sites, self._max_rows))

    def build_tiles(self, window: ImputationWindow) -> list[ImputationTile]:
        n_samples = self.source.n_samples
        return [
            ImputationTile(window, batch, n_samples, self.method, self.seed)
            for batch in self.batches
        ]

    def build_model_task(self, window: ImputationWindow) -> Delayed | None:
        if self._reference is None:
            return None
        tuning_tile = replace(
            self.build_tiles(window)[0], samples=self.batches[0][:_TUNING_SAMPLES]
        )
        return self._reference.build_model_task(
            tuning_tile, build_window_read_task(self.source, window), calibrate=True
        )
