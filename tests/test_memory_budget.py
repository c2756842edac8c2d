"""Inputs and results that are large for the budget are processed within it, or refused."""

import gzip
import re
import struct
import tracemalloc
import zipfile
from compression import zstd
from contextlib import contextmanager

import dask
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskgen as dg
from daskgen.dataset import sumstats
from daskgen.dataset.gwas_ssf import write_ssf
from daskgen.dataset.labels import to_string_array
from daskgen.errors import DaskgenError
from daskgen.io import bounded_text
from daskgen.io.formats.plink_metadata import scan_variants
from daskgen.io.formats.vcf_header import read_header
from daskgen.io.formats.vcf_text import TextSpan
from daskgen.io.location import Location
from daskgen.io.memory_budget import PROCESS_BYTES
from daskgen.io.store.bounded_codecs import decode_bounded
from daskgen.io.tables import weights
from daskgen.io.tables.samples import read_table

pytestmark = pytest.mark.slow

MIB = 1 << 20
AVAILABLE_BYTES = 32 * MIB


def set_budget(available_bytes=AVAILABLE_BYTES):
    return dask.config.set({"daskgen.memory": PROCESS_BYTES + available_bytes})


def set_advised_budget(error):
    return dask.config.set({"daskgen.memory": re.search(r"--memory (\S+),", str(error))[1]})


@contextmanager
def assert_peak_below(max_bytes=AVAILABLE_BYTES):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


def write_bomb(path, header, pattern):
    compress = zstd.compress if path.suffix == ".zst" else gzip.compress
    path.write_bytes(compress(header) + compress(pattern * (MIB // len(pattern))) * 64)
    return path


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    path = tmp_path_factory.mktemp("memory") / "a.vcz"
    dg.simulate.cohort(30, 600, seed=1).to_store(path)
    return dg.open_store(path)


@pytest.fixture
def hits_table(ds):
    rng, alleles = np.random.default_rng(0), ds.variant_allele.values
    columns = {
        "chromosome": ds.contig_id.values[ds.variant_contig.values],
        "base_pair_location": ds.variant_position.values,
        "effect_allele": alleles[:, 1],
        "other_allele": alleles[:, 0],
        "beta": rng.normal(size=len(alleles)),
        "standard_error": 1.0,
        "effect_allele_frequency": 0.5,
        "neg_log_10_p_value": rng.exponential(size=len(alleles)),
        "variant_id": ds.variant_id.values,
    }
    return pd.DataFrame(columns).round(4)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(bounded_text, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(sumstats, "_MAX_BATCH_BYTES", 100_000)
    monkeypatch.setattr(weights, "MATCHING_BYTES", AVAILABLE_BYTES // 300)
    with set_budget():
        yield


def test_select_with_one_long_id_does_not_pad_the_others(ds):
    ids = ["x" * 2000, *ds.variant_id.values[:3], *(f"absent{i}" for i in range(20_000))]
    dg.select(ds, variants=ids[1:4])  # imports
    with assert_peak_below():
        assert dg.select(ds, variants=ids).sizes["variants"] == 3
        assert to_string_array(ids).tolist() == ids


@pytest.mark.parametrize("header, pattern", [(b"", b"A"), (b"IID\ty\n", b"a\t1\n"), (b"", b"\t")])
def test_read_table_refuses_a_bomb_within_the_budget(tmp_path, header, pattern):
    path = write_bomb(tmp_path / "a.tsv.gz", header, pattern)
    with set_budget(), assert_peak_below(), pytest.raises(DaskgenError, match="memory"):
        read_table(path)


def test_read_table_succeeds_with_the_advised_budget(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text("IID\ty\n" + "".join(f"s{i}\t1\n" for i in range(100_000)))
    with set_budget(), pytest.raises(DaskgenError, match="--memory") as caught:
        read_table(path)
    with set_advised_budget(caught.value):
        assert len(read_table(path)) == 100_000


def test_read_table_refuses_a_workbook_bomb_within_the_budget(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(AVAILABLE_BYTES))
    with set_budget(), assert_peak_below(), pytest.raises(DaskgenError, match="--memory"):
        read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize("pattern", [b"A", b"##a=" + b"b" * 200 + b"\n"], ids=["line", "header"])
@pytest.mark.parametrize("name", ["a.vcf.gz", "a.pvar.zst"])
def test_variant_readers_refuse_a_bomb_within_the_budget(tmp_path, name, pattern):
    file = Location.from_path(write_bomb(tmp_path / name, b"##fileformat=VCFv4.2\n", pattern))
    with set_budget(), assert_peak_below(), pytest.raises(DaskgenError, match="--memory"):
        read_header(TextSpan.from_file(file)) if "vcf" in name else scan_variants(file, 1000)


def test_batch_readers_refuse_an_endless_line_within_the_budget(tmp_path):
    path = write_bomb(tmp_path / "a.tsv.gz", b"", b"A")
    with set_budget(), assert_peak_below():
        with pytest.raises(DaskgenError, match="a line is longer"):
            sumstats.read_associations(path)
        with pytest.raises(DaskgenError, match="a line is longer"):
            list(weights.read_weights(path, None, None))


def test_ingest_refuses_a_bcf_that_declares_a_huge_header(tmp_path):
    (tmp_path / "a.bcf").write_bytes(gzip.compress(b"BCF\2\2" + struct.pack("<I", 1 << 30)))
    with set_budget(), pytest.raises(DaskgenError, match="exceeds the memory budget"):
        dg.ingest(tmp_path / "a.bcf", tmp_path / "a.vcz")


def test_ingest_refuses_a_bgen_variant_that_declares_a_huge_size(tmp_path):
    flags = 1 | 2 << 2 | 1 << 31  # zlib, layout 2, sample IDs
    header = struct.pack("<III4sI", 20, 1, 1, b"bgen", flags) + struct.pack("<IIHc", 11, 1, 1, b"A")
    site = struct.pack("<HcHcHcIHIcIc", 1, b"v", 1, b"v", 1, b"1", 5, 2, 1, b"A", 1, b"C")
    block = struct.pack("<II", 12, 1 << 30) + bytes(8)
    (tmp_path / "a.bgen").write_bytes(struct.pack("<I", len(header)) + header + site + block)
    with set_budget(512 * MIB), pytest.raises(DaskgenError, match="expands to more than"):
        dg.ingest(tmp_path / "a.bgen", tmp_path / "a.vcz")


@pytest.mark.parametrize("name", ["zstd", "blosc", "lz4", "gzip", "zlib", "bz2", "lzma"])
def test_decode_bounded_refuses_only_oversized_chunks(name):
    codec = numcodecs.get_codec({"id": name} | {"preset": 0} if name == "lzma" else {"id": name})
    assert bytes(decode_bounded(codec, codec.encode(b"abc" * 100), 300)) == b"abc" * 100
    bomb = codec.encode(bytes(17 * MIB))
    with set_budget(), pytest.raises(ValueError, match="expands to more than"):
        decode_bounded(codec, bomb, 300)


@pytest.mark.parametrize("dropped", [[], ["chromosome", "base_pair_location"]])
@pytest.mark.parametrize("is_file", [True, False])
def test_polygenic_score_in_batches_equals_the_matrix_product(
    ds, hits_table, tmp_path, small_batches, dropped, is_file
):
    source = table = hits_table.drop(columns=dropped).sample(frac=1, random_state=0)
    if is_file:
        table.to_csv(source := tmp_path / "a.tsv.gz", sep="\t", index=False)
    assert len(list(weights.read_weights(source, None, None))) > 2
    calls = ds.call_genotype.values
    counts = np.where(calls.min(axis=2) < 0, np.nan, calls.sum(axis=2))
    counts = np.where(np.isnan(counts), np.nanmean(counts, axis=1, keepdims=True), counts)
    scores = dg.polygenic_score(ds, source, frequencies="samples").sample_score[:, 0]
    np.testing.assert_allclose(scores, hits_table.beta.to_numpy() @ counts, atol=1e-4)


@pytest.mark.parametrize("last_line", ["v\tA\tinf", "v\tA"])
def test_read_weights_names_the_line_in_a_later_batch(tmp_path, small_batches, last_line):
    lines = ["ID\tA1\tweight", *(f"v{i}\tA\t1" for i in range(600)), last_line]
    (tmp_path / "a.tsv").write_text("\n".join(lines))
    with pytest.raises(DaskgenError, match="line 602:"):
        list(weights.read_weights(tmp_path / "a.tsv", None, None))


def test_read_associations_keeps_only_rows_below_max_p(hits_table, tmp_path, small_batches):
    hits_table.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    hits = sumstats.read_associations(tmp_path / "a.tsv", 0.01)
    expected = hits_table[hits_table.neg_log_10_p_value >= 2]
    assert hits.variant_id.values.tolist() == expected.variant_id.tolist()
    assert hits.contig_id.values[hits.variant_contig].tolist() == expected.chromosome.tolist()


def test_write_ssf_in_batches_equals_the_whole(hits_table, tmp_path, small_batches):
    # Contig 23 is an autosome only because of contig 29, which is in the last batch.
    hits_table.loc[[0, 599], "chromosome"] = ["23", "29"]
    hits_table.to_csv(path := tmp_path / "y.tsv", sep="\t", index=False)
    batches = list(sumstats.read_association_batches(path))
    assert len(batches) > 2
    write_ssf(iter(batches), tmp_path / "batches")
    write_ssf(sumstats.read_associations(path), tmp_path / "whole")
    expected = (tmp_path / "whole.y.ssf.tsv").read_text()
    assert (tmp_path / "batches.y.ssf.tsv").read_text() == expected


def test_king_pairs_succeeds_with_the_advised_budget(tmp_path):
    dg.simulate.cohort(1800, 20, seed=1).to_store(tmp_path / "a.vcz")
    ds = dg.open_store(tmp_path / "a.vcz")
    with set_budget(48 * MIB), pytest.raises(DaskgenError, match="pairs above") as caught:
        dg.king_pairs(ds, -1000)
    with set_advised_budget(caught.value):
        pairs = dg.king_pairs(ds, -1000)
    rows, columns = np.nonzero(np.tril(dg.king(ds).stat_kinship.values > -1000, -1))
    np.testing.assert_array_equal(pairs.pair_sample_0, rows)
    np.testing.assert_array_equal(pairs.pair_sample_1, columns)


def test_unrelated_on_a_dense_graph_is_maximal_within_the_budget():
    is_related = np.tril(np.random.default_rng(0).random((1503, 1503)) < 0.4, -1)
    is_related[1500:] = False
    is_related[1501, 1500] = is_related[1502, 1501] = True  # a separate path of three samples
    first, second = (ends.astype(np.int32) for ends in np.nonzero(is_related))
    variables = {"stat_kinship": np.full(len(first), 0.25, np.float32)}
    variables |= {"pair_sample_0": first, "pair_sample_1": second}
    pairs = xr.Dataset(
        {name: ("pairs", values) for name, values in variables.items()},
        {"sample_id": ("samples", [f"s{i}" for i in range(1503)])},
    )
    dg.unrelated(pairs)  # imports
    with set_budget(), assert_peak_below():
        keep = dg.unrelated(pairs).to_numpy()
    has_kept_relative = (is_related | is_related.T)[:, keep].any(axis=1)
    np.testing.assert_array_equal(has_kept_relative, ~keep)
    assert keep[1500:].tolist() == [True, False, True]
