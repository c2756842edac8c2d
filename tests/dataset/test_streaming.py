import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskgen as dg
from daskgen.association import scan_graph
from daskgen.dataset import streaming
from daskgen.dataset.labels import get_variant_labels
from daskgen.dataset.output import write_associations
from daskgen.dataset.results import ResultDestination, ResultWriter
from daskgen.engine import result_columns
from daskgen.engine.resources import get_current_workers
from daskgen.io.location import Location
from daskgen.io.store.zarr_array import ZSTD
from daskgen.quality.output import write_variant_table
from reference import format_vcf, make_random_calls


@pytest.fixture
def store(tmp_path, small_chunks, monkeypatch):
    monkeypatch.setattr(streaming, "_BLOCK_CELLS", 1)
    text = format_vcf(make_random_calls(700, 9, 0)).replace("v5\tA\tC", "é;x\tATT\t.")
    (tmp_path / "a.vcf").write_text(text.replace("v699\t", ".\t"))
    return dg.ingest(tmp_path / "a.vcf", tmp_path / "a.vcz")


def write_stats_table(ds, path, lazy):
    write_variant_table(dg.variant_stats(ds, lazy=lazy), Location.from_path(path))
    return path.read_text()


@pytest.mark.parametrize("rows", [slice(None), slice(3, None, 2)])
def test_streamed_labels_match_loaded_labels(store, tmp_path, rows):
    ds = dg.select(store, variants=rows) if rows.start else store
    copied = write_stats_table(ds, tmp_path / "copied", True)
    assert copied == write_stats_table(ds, tmp_path / "loaded", False)
    assert "\t6\t.\tATT\té;x\t" in copied


@pytest.mark.parametrize("content", [None, b"junk", "short"])
def test_streamed_labels_corrupt_chunk_raises(store, tmp_path, content):
    chunk = tmp_path / "a.vcz" / "variant_id" / "1"
    chunk.unlink()
    if content == "short":
        content = ZSTD.encode(np.array([64, 1000], np.uint32))
    if content:
        chunk.write_bytes(content)
    with pytest.raises(dg.DaskgenError, match=r"variant_id/1 is (missing|corrupt)"):
        write_stats_table(store, tmp_path / "a", True)
    assert not list(tmp_path.glob("a.*.tmp"))


@pytest.mark.parametrize("rows", [50, 333, 1000])
def test_result_writer_rechunks_labels(store, tmp_path, rows):
    job = ResultDestination.from_options(tmp_path / "out", False, None, inputs=()).start_job(
        get_current_workers()
    )
    labels = get_variant_labels(store, lazy=True)
    copied = ResultWriter(job).publish(labels, {"analysis": "none"}, rows)
    from_xarray = xr.open_zarr(tmp_path / "out")
    for name in ("variant_id", "variant_allele"):
        assert copied[name].values.tolist() == store[name].values.tolist()
        assert from_xarray[name].values.tolist() == store[name].values.tolist()


@pytest.mark.parametrize("n_traits", [2, 17])
def test_gwas_lazy_matches_eager_and_scans_once(store, tmp_path, monkeypatch, n_traits):
    traits = pd.DataFrame(np.random.default_rng(0).normal(size=(9, n_traits)), store.sample_id)
    traits = traits.add_prefix("t")
    eager = dg.gwas(store, traits, family="linear")
    scan_variant_range, counts = scan_graph.scan_variant_range, []

    def count_scanned(*inputs, **constants):
        results = scan_variant_range(*inputs, **constants)
        counts.append(len(results["n"]))
        return results

    monkeypatch.setattr(scan_graph, "scan_variant_range", count_scanned)
    monkeypatch.setattr(result_columns, "_MAX_CHUNK_ROWS", 100)
    lazy = dg.gwas(store, traits, family="linear", lazy=True)
    assert bool(counts) == (n_traits > 16)
    for name, result in {"eager": eager, "lazy": lazy}.items():
        write_associations(result, Location.from_path(tmp_path / name))
    assert sum(counts) == 700
    assert (tmp_path / "lazy.t1.tsv").read_text() == (tmp_path / "eager.t1.tsv").read_text()
    assert lazy.compute().identical(eager)
