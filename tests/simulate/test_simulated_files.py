import gzip
import shutil
import subprocess

import dask
import numpy as np
import pytest

from daskgen import simulate
from daskgen.dataset.store import open_store
from daskgen.errors import DaskgenError


@pytest.fixture(params=["array", "sequence"])
def cohort(request):
    return simulate.cohort(101, 2500, kind=request.param, missing_rate=0.01, n_contigs=3)


def test_to_vcf_and_to_store_write_same_calls(cohort, tmp_path):
    cohort.to_vcf(tmp_path / "cohort.vcf.gz")
    cohort.to_store(tmp_path / "cohort.vcz")
    with gzip.open(tmp_path / "cohort.vcf.gz", "rt") as lines:
        header, *records = (line.split() for line in lines if not line.startswith("##"))
    records = np.array(records)
    ds = open_store(tmp_path / "cohort.vcz")

    assert header[9:] == ds.sample_id.values.tolist() == cohort.samples.index.tolist()
    np.testing.assert_array_equal(records[:, 0], ds.contig_id.values[ds.variant_contig.values])
    np.testing.assert_array_equal(records[:, 1].astype(int), ds.variant_position)
    np.testing.assert_array_equal(records[:, 2], ds.variant_id)
    np.testing.assert_array_equal(records[:, 3:5], ds.variant_allele)
    assert (records[:, 3] != records[:, 4]).all()
    alleles = np.array(["0", "1", "."])[ds.call_genotype.values]
    separator = "|" if cohort.kind == "sequence" else "/"
    np.testing.assert_array_equal(records[:, 9:], alleles[..., 0] + separator + alleles[..., 1])


@pytest.mark.skipif(not shutil.which("bcftools"), reason="needs bcftools")
def test_to_vcf_output_is_indexable_by_bcftools(cohort, tmp_path):
    path = tmp_path / "cohort.vcf.gz"
    cohort.to_vcf(path)
    subprocess.run(["bcftools", "index", "--tbi", path], check=True)
    view = subprocess.run(["bcftools", "view", "-H", "-r", "2", path], capture_output=True)
    assert view.stderr == b""
    lines = gzip.decompress(path.read_bytes()).splitlines()
    assert view.stdout.splitlines() == [line for line in lines if line.startswith(b"2\t")]
    assert len(view.stdout.splitlines()) == cohort.contigs[1].n_variants


def test_to_vcf_is_independent_of_thread_count(cohort, tmp_path):
    for threads in (1, 3):
        with dask.config.set(num_workers=threads):
            cohort.to_vcf(tmp_path / f"{threads}.vcf.gz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.vcf.gz", "3.vcf.gz"]
    assert (tmp_path / "1.vcf.gz").read_bytes() == (tmp_path / "3.vcf.gz").read_bytes()


def test_to_vcf_existing_file_requires_overwrite(tmp_path):
    path = tmp_path / "cohort.vcf.gz"
    path.write_text("precious")
    with pytest.raises(DaskgenError, match="overwrite=True"):
        simulate.cohort(5, 5).to_vcf(path)
    assert path.read_text() == "precious"
    simulate.cohort(5, 5).to_vcf(path, overwrite=True)
    assert gzip.decompress(path.read_bytes()).startswith(b"##fileformat=VCF")


def test_to_vcf_uncompressed_suffix_raises(tmp_path):
    with pytest.raises(DaskgenError, match=r"\.vcf\.gz"):
        simulate.cohort(5, 5).to_vcf(tmp_path / "cohort.vcf")
