"""Create stores, and open them as lazy xarray Datasets."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from daskgen.batching import ceil_div
from daskgen.dataset.labels import get_contig_ids, load_array, set_sample_coordinates
from daskgen.dataset.reference import make_reference_attrs
from daskgen.dataset.select import register_source
from daskgen.engine.origins import register_origin
from daskgen.engine.sources import StoredSource
from daskgen.errors import DaskgenError
from daskgen.io.location import Location, PathLike, StorageOptions
from daskgen.io.store.reader import ZarrStore
from daskgen.io.store.zarr_array import ZarrArray

_LARGE_DIMS = {"variants", "samples_0", "samples_1", "pairs"}
_MAX_LABEL_CHUNKS = 6000


def ingest(
    inputs: PathLike | Iterable[PathLike],
    store: PathLike,
    *,
    split_multiallelics: bool = True,
    fields: Iterable[str] = (),
    overwrite: bool = False,
    species: str | None = None,
    build: str | None = None,
    sample_file: PathLike | None = None,
    bgen_ref: str = "first",
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Convert VCF, BCF, PLINK BED, PGEN or BGEN files into a store, and open it.

    An interrupted run resumes when it is called again with the same arguments.

    Parameters
    ----------
    inputs
        A file, a PLINK fileset's prefix, a pattern such as ``"chr*.vcf.gz"`` (chr2 comes before
        chr10), or a list of these. All have one format and the same samples, in any order. No
        index is needed.
    store
        The directory or URL to write.
    split_multiallelics
        Give each ALT its own row, in which the other ALTs count as REF.
    fields
        Other fields of VCF, BCF or .pvar files to store, as `variant_X` and `call_X`: for example
        "INFO/R2", "FORMAT/GQ", or "DP" for both INFO's and FORMAT's.
    overwrite
        Replace an existing store, once the new one is complete.
    species, build
        Stored as attributes; see `open_store`.
    sample_file
        The .sample file of BGEN inputs, by default the one with each input's stem.
    bgen_ref
        Whether a BGEN variant's "first" allele is REF, as in UK Biobank, or its "last", as plink2
        writes by default.
    storage_options
        Options for fsspec, for the inputs and the store that are URLs.

    Returns
    -------
    xarray.Dataset
        The store, as `open_store` returns it.

    Raises
    ------
    DaskgenError
        If an input is corrupt, the inputs have different samples, or `store` exists and
        `overwrite` is false.

    Examples
    --------
    >>> dg.simulate.cohort(20, 100).to_vcf("cohort.vcf.gz")
    >>> dg.ingest("cohort.vcf.gz", "cohort.vcz").call_genotype.shape
    (100, 20, 2)
    """
    from daskgen.dataset.ingest import ingest_files

    ingest_files(
        inputs,
        store,
        split_multiallelics=split_multiallelics,
        fields=fields,
        overwrite=overwrite,
        species=species,
        build=build,
        sample_file=sample_file,
        bgen_ref=bgen_ref,
        storage_options=storage_options,
    )
    return open_store(store, storage_options=storage_options)


def open_store(
    store: PathLike,
    *,
    species: str | None = None,
    build: str | None = None,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Open a VCF Zarr store, written by daskgen, bio2zarr or sgkit, or a result saved by `out=`.

    Parameters
    ----------
    store
        A directory or URL.
    species
        "human", "cow", "dog", "horse", "mouse", "sheep" or "other". It becomes the attribute
        `species`, and determines which numbered contigs are PLINK's codes for X, Y, XY and MT.
        Analyses require it if the contig names are ambiguous.
    build
        "GRCh37" or "GRCh38" (or hg19, b37, hg38). It becomes the attribute `build`, and locates
        the pseudo-autosomal regions. Both override the values that `ingest` stored.
    storage_options
        Options for fsspec, if the store is a URL.

    Returns
    -------
    xarray.Dataset
        A Dataset in sgkit's conventions. Variables with a `variants` dimension are Dask arrays.

    Raises
    ------
    DaskgenError
        If `store` does not exist, is incomplete, or was written by a newer daskgen.

    Examples
    --------
    >>> dg.simulate.cohort(20, 100).to_store("cohort.vcz")
    >>> dg.open_store("cohort.vcz", build="hg38").attrs["build"]
    'GRCh38'
    """
    attrs = make_reference_attrs(species, build)
    location = Location.from_path(store, storage_options)
    ds = _open_dataset(location).assign_attrs(attrs)
    for encoding in (ds.encoding, *(variable.encoding for variable in ds.variables.values())):
        encoding["source"] = str(location)  # so that no output replaces the store
    return ds


def _open_dataset(directory: Location) -> xr.Dataset:
    if (directory / "zarr.json").exists():  # Zarr format 3
        options: Any = None if directory.is_local else dict(directory.options)
        ds = xr.open_zarr(
            directory.url, storage_options=options, consolidated=False, decode_cf=False
        )
        return ds.drop_vars("region_index", errors="ignore")
    store = ZarrStore.open(directory)
    if "analysis" in store.attrs:
        return set_sample_coordinates(build_lazy_dataset(store.arrays, store.attrs))
    if "sample_id" not in store.arrays or "variant_position" not in store.arrays:
        raise DaskgenError(f"{directory} is a Zarr group, but holds no variants and samples.")
    # The index describes the store's chunks, so it would be wrong after any selection.
    arrays = {name: array for name, array in store.arrays.items() if name != "region_index"}
    ds = build_lazy_dataset(arrays, store.attrs)
    if store.genotypes and ds["call_genotype"].size:
        register_source(ds, StoredSource(store.genotypes, dosage_reader=store.dosages))
    return ds


def build_lazy_dataset(arrays: Mapping[str, ZarrArray], attrs: Mapping[str, Any]) -> xr.Dataset:
    """Build a Dataset from Zarr arrays.

    Sample, contig and trait labels are read eagerly; the rest is lazy.
    """
    token = uuid.uuid4().hex
    variables = {}
    for name, array in arrays.items():
        data: Any
        is_small = _LARGE_DIMS.isdisjoint(array.dims) and array.dims != ("samples", "groups")
        if is_small or array.dims == (name,) or 0 in array.shape:
            data = array[()]
        else:
            meta = np.empty((0,) * array.ndim, array.dtype)
            data = da.from_array(
                array, _choose_dask_chunks(array), f"{name}-{token}", fancy=False, meta=meta
            )
            register_origin(data, stored_array=array)
        # `fastpath` keeps text as objects, which pandas would turn into its own string type.
        variables[name] = xr.Variable(array.dims, data, dict(array.attrs), fastpath=True)
    return xr.Dataset(variables, attrs=dict(attrs))


def _choose_dask_chunks(array: ZarrArray) -> tuple[int, ...]:
    """Return the stored chunk shape, merging the small label chunks of a very large store."""
    is_label = array.dims[0] == "variants" and {"samples", "traits"}.isdisjoint(array.dims)
    merge_factor = ceil_div(array.grid[0], _MAX_LABEL_CHUNKS) if is_label else 1
    return (array.chunks[0] * merge_factor, *array.chunks[1:])


def info(ds: xr.Dataset) -> pd.DataFrame:
    """Summarize a Dataset by contig, without reading its calls.

    Parameters
    ----------
    ds
        Genotypes, or a result with a `variants` dimension.

    Returns
    -------
    pandas.DataFrame
        The variant count and the first and last position of each contig that has variants. Its
        `attrs` hold the numbers of `variants` and `samples`, the `ploidy` and the `fields`.

    Raises
    ------
    DaskgenError
        If `ds` has no `variant_position`.

    Examples
    --------
    >>> summary = dg.info(ds)
    >>> summary.index.tolist(), summary.attrs["samples"]
    (['1', '2'], 200)
    """
    if not isinstance(ds, xr.Dataset) or "variant_position" not in ds:
        raise DaskgenError("ds must be a Dataset with variants, such as open_store returns.")
    position = pd.Series(load_array(ds["variant_position"].data))
    table = position.groupby(load_array(ds["variant_contig"].data)).agg(["size", "min", "max"])
    table.columns = pd.Index(["variants", "first_position", "last_position"])
    table.index = pd.Index(get_contig_ids(ds)[np.asarray(table.index)], name="contig")
    table.attrs = {dim: ds.sizes.get(dim, 0) for dim in ("variants", "samples", "ploidy")}
    table.attrs["fields"] = [str(name) for name in ds.data_vars]
    return table
