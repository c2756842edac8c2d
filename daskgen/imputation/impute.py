"""Genotype imputation into a new store."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from daskgen.batching import iter_slices
from daskgen.dataset.genotypes import make_genotype_source
from daskgen.dataset.labels import make_provenance_attrs
from daskgen.dataset.store import open_store
from daskgen.engine.checkpoint import ResumableJob, hash_inputs
from daskgen.engine.tasks import broadcast_value
from daskgen.imputation.chunk_reader import open_call_planes, open_site_labels
from daskgen.imputation.output import ScratchDosages, build_header, plan_store_layout, write_chunk
from daskgen.imputation.plan import ImputationPlan
from daskgen.imputation.ploidy import ImputedPloidy
from daskgen.imputation.tasks import ImputationTile, WindowModel, build_window_read_task
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.outputs import check_store_output, get_locations
from daskgen.io.store.layout import StoreLayout, estimate_writer_bytes
from daskgen.io.store.writer import ChunkSummary, finalize_store
from daskgen.log import logger
from daskgen.typing import Array

_MIN_SCRATCH_ROWS, _MAX_SCRATCH_ROWS = 64, 1024


def impute(
    ds: xr.Dataset,
    store: PathLike,
    *,
    reference: xr.Dataset | PathLike | None = None,
    method: str = "auto",
    window_kb: float = 500,
    strand: str = "auto",
    seed: int = 0,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Impute missing calls and, with a reference panel, untyped variants into a new store.

    An interrupted run resumes when it is repeated with the same arguments.

    Parameters
    ----------
    ds
        The target genotypes, sorted by position. Hard calls are used, and may be unphased.
    store
        The directory or URL to write.
    reference
        The reference panel, as genotypes or a store's path. Variants match by position and alleles.
    method
        "regression" is ridge regression on nearby variants, and "als" is low-rank matrix
        completion. "haplotypes" is Li-Stephens copying from the panel (or else the other samples),
        blended with regression. "auto" selects "haplotypes" for a phased panel, and otherwise
        "regression". Without a panel, "haplotypes" is more accurate but much slower.
    window_kb
        A variant with no typed variant within this distance is imputed as the panel's mean.
    strand
        "unknown" corrects strand flips and drops the target's A/T and C/G variants; "same" does
        neither. "auto" is like "unknown", but keeps the A/T and C/G variants whose frequency and LD
        show that they are on the panel's strand.
    seed
        The random seed of the masks that select a rank or penalty, and of the randomized SVD.
    overwrite
        Replace an existing store once the new one is complete.
    storage_options
        Options for fsspec, for stores that are URLs.

    Returns
    -------
    The opened store, with the panel's variants and the target-only ones. `call_DS` holds dosages
    rounded to 0.01, and `call_genotype` the observed or else best-guess calls. `variant_IMP` flags
    variants with no observed call, and `variant_R2` estimates the squared correlation with the true
    genotypes. Attributes count the matched, swapped, flipped and dropped variants.

    Raises
    ------
    DaskgenError
        If an input is unsorted or multiallelic, the target and panel differ in genome build or
        share no variants, or `store` exists and `overwrite` is false.

    References
    ----------
    Li and Stephens (2003). Modeling linkage disequilibrium and identifying recombination hotspots
    using single-nucleotide polymorphism data. Genetics 165:2213.

    Examples
    --------
    >>> imputed = dg.impute(ds, "imputed.vcz")
    >>> int((imputed.call_genotype.values < 0).sum())
    0
    """
    destination = Location.from_path(store, storage_options)
    input_locations = get_locations([ds, reference], storage_options)
    check_store_output(destination, overwrite=overwrite, inputs=input_locations)
    panel = open_panel(reference, storage_options)
    plan = ImputationPlan(ds, panel, method, window_kb, strand, seed)
    header = build_header(ds, panel, plan.contigs)
    attrs = make_provenance_attrs("impute", **plan.parameters)
    attrs["imputation_method"] = attrs.pop("method")
    del attrs["analysis"]  # this attribute would mark the store as a saved result
    header = replace(header, attrs=header.attrs | attrs)

    ploidy = ImputedPloidy.from_sites(ds, plan.sites, plan.contigs, header.attrs)
    writers = plan.workers.limit_threads(estimate_writer_bytes(header), "Writing the store")
    inputs = [
        plan.source.compute_fingerprint(),
        panel is None or make_genotype_source(panel).compute_fingerprint(),
    ]
    name = hash_inputs(inputs, header, plan.sites, plan.batches)
    job = ResumableJob(destination, name, overwrite, plan.workers)
    layout = plan_store_layout(job.stage.group, header, len(plan.sites))
    dosages = _impute_windows(job, plan, layout)
    job.workers = writers
    written = _write_store_chunks(job, plan, layout, dosages, ploidy, ds, panel)
    finalize_store(job.stage.group, layout, header, written)
    job.publish(layout.arrays.values())
    logger.info(
        f"Wrote {len(plan.sites):,} variants ({np.sum(~plan.sites.is_typed):,} untyped) x "
        f"{len(header.samples):,} samples to {destination}."
    )
    return open_store(store, storage_options=storage_options)


def open_panel(
    reference: xr.Dataset | PathLike | None, options: StorageOptions
) -> xr.Dataset | None:
    if reference is None or isinstance(reference, xr.Dataset):
        return reference
    return open_store(reference, storage_options=options)


def _impute_windows(
    job: ResumableJob, plan: ImputationPlan, layout: StoreLayout
) -> list[ScratchDosages]:
    """Save each window's dosages as bytes, because a store chunk needs every sample batch."""
    rows = min(max(layout.arrays["call_DS"].chunks[0], _MIN_SCRATCH_ROWS), _MAX_SCRATCH_ROWS)
    windows, n_samples = plan.build_windows(plan.sites), plan.source.n_samples
    get_model = cache(lambda i: plan.build_model_task(windows[i]))
    get_tiles = cache(lambda i: broadcast_value(plan.build_tiles(windows[i])))
    arrays: list[ScratchDosages] = []
    steps = {}

    def build_step(name: str, i: int, batch: int) -> Delayed:
        inputs = build_window_read_task(plan.source, windows[i]), get_model(i), get_tiles(i)
        return job.create_step(name, _impute_and_save, *inputs, batch=batch, out=arrays[i])

    for i, window in enumerate(windows):
        shape = window.core.stop - window.core.start, n_samples
        arrays.append(
            ScratchDosages.create(job.stage.scratch / str(i), shape, (rows, len(plan.batches[0])))
        )
        for batch in range(len(plan.batches)):
            steps[f"impute-{i}-{batch}"] = partial(build_step, i=i, batch=batch)
    job.run_steps(steps, "Imputing")
    return arrays


def _impute_and_save(
    blocks: Iterable[Array] | None,
    model: WindowModel | None,
    tiles: list[ImputationTile],
    batch: int,
    out: ScratchDosages,
) -> None:
    hundredths, rows = (
        tiles[batch].impute(*tiles[batch].read_calls(blocks), model),
        out.hundredths.chunks[0],
    )
    for chunk, chunk_rows in enumerate(iter_slices(len(hundredths), rows)):
        out.hundredths.write_chunk((chunk, batch), hundredths[chunk_rows])
    if batch == 0:
        out.slopes.write_chunk((0,), tiles[0].select_slopes(model))


def _write_store_chunks(
    job: ResumableJob,
    plan: ImputationPlan,
    layout: StoreLayout,
    dosages: list[ScratchDosages],
    ploidy: ImputedPloidy,
    ds: xr.Dataset,
    panel: xr.Dataset | None,
) -> list[ChunkSummary]:
    for array in layout.arrays.values():
        array.directory.make_directory()
    size, broadcast = layout.arrays["call_DS"].chunks[0], broadcast_value(layout)
    starts = np.cumsum([0, *(saved.hundredths.shape[0] for saved in dosages)]).tolist()
    planes, nearest = open_call_planes(ds, phase=True), ploidy.find_nearest_typed(plan.sites)
    target_labels = open_site_labels(ds, filters=True)
    panel_labels = None if panel is None else open_site_labels(panel, filters=False)

    def build_step(name: str, start: int) -> Delayed:
        stop = min(start + size, len(plan.sites))
        sites, nearest_rows = plan.sites[start:stop], nearest[start:stop]
        rows = np.unique(nearest_rows[nearest_rows >= 0])
        overlapping = range(
            np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop)
        )
        return job.create_step(
            name,
            write_chunk,
            broadcast,
            planes.take_rows(rows),
            panel_labels and panel_labels.take_rows(sites.panel_row[sites.in_panel]),
            target_labels.take_rows(sites.target_row[sites.is_typed]),
            chunk=start // size,
            sites=sites,
            ploidy=ploidy[start:stop],
            plane_row=np.where(nearest_rows >= 0, np.searchsorted(rows, nearest_rows), -1).astype(
                np.int32
            ),
            dosage_slices=[
                (dosages[i], slice(max(start - starts[i], 0), stop - starts[i]))
                for i in overlapping
            ],
        )

    steps = {
        f"write-{offset}": partial(build_step, start=offset)
        for offset in range(0, len(plan.sites), size)
    }
    return job.run_steps(steps, "Writing")
