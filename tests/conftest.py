import gzip
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import dask
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import daskgen as dg
from daskgen.cli import main
from daskgen.engine import genotype_matrix, gram
from daskgen.io.store import layout
from fake_gpu import has_gpu, install_fake_gpu
from reference import make_random_calls, write_vcf

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
GEMMA_EXAMPLES = Path("/usr/share/doc/gemma/example")

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return SHARED_DATA


def make_program_runner(name):
    if shutil.which(name) is None:
        pytest.skip(f"{name} is not installed")

    def run_program(*arguments):
        process = subprocess.run([name, *map(str, arguments)], capture_output=True, text=True)
        if process.returncode:
            raise subprocess.CalledProcessError(
                process.returncode, name, process.stdout + process.stderr
            )
        return process.stdout

    return run_program


@pytest.fixture(scope="session")
def bcftools():
    return make_program_runner("bcftools")


@pytest.fixture(scope="session")
def plink2():
    return make_program_runner("plink2")


@pytest.fixture(scope="session")
def vcztools():
    return make_program_runner("vcztools")


@pytest.fixture(scope="session")
def vcf2zarr():
    return make_program_runner("vcf2zarr")


@pytest.fixture(scope="session")
def gemma():
    return make_program_runner("gemma")


@pytest.fixture(scope="session")
def mice(tmp_path_factory):
    """GEMMA's 1,940 mice: the Dataset `ds`, its `store` path, the PLINK prefix `bed`, and `traits`.

    The published results use `dosages`, and their centered `grm` over the variants that are common
    among the mice with a CD8 value. A variant without a position gets that of the previous variant.
    """
    if not (GEMMA_EXAMPLES / "mouse_hs1940.bed.gz").exists():
        pytest.skip("Debian's gemma-doc is not installed")
    directory = tmp_path_factory.mktemp("mice")
    for suffix in ("bed", "bim", "fam"):
        compressed = (GEMMA_EXAMPLES / f"mouse_hs1940.{suffix}.gz").read_bytes()
        (directory / f"mice.{suffix}").write_bytes(gzip.decompress(compressed))
    bim, fam = (
        pd.read_csv(directory / f"mice.{s}", sep=r"\s+", header=None) for s in ("bim", "fam")
    )
    bim[3] = bim[3].clip(lower=1).groupby(bim[0]).cummax()
    bim.to_csv(directory / "mice.bim", sep="\t", header=False, index=False)
    dg.ingest(directory / "mice.bed", directory / "mice.vcz")
    ds = dg.open_store(directory / "mice.vcz", species="mouse")
    traits = pd.DataFrame({"CD8": fam[5].values, "MCH": fam[10].values}, ds.sample_id.values)
    imputed = pd.read_csv(GEMMA_EXAMPLES / "mouse_hs1940.geno.txt.gz", header=None, index_col=0)
    counts = imputed.iloc[:, 2:].to_numpy("float32")
    dosages = ds.assign(call_DS=(("variants", "samples"), counts))
    common_dosages = counts[abs(counts[:, traits.CD8.notna()].mean(axis=1) - 1) <= 0.98].astype(
        float
    )
    common_dosages -= common_dosages.mean(axis=1, keepdims=True)
    grm = pd.DataFrame(
        common_dosages.T @ common_dosages / len(common_dosages), traits.index, traits.index
    )
    files = {"store": directory / "mice.vcz", "bed": directory / "mice"}
    return SimpleNamespace(ds=ds, dosages=dosages, traits=traits, grm=grm, **files)


@pytest.fixture(scope="session")
def run_command():
    """Return a function that runs daskgen, checks its exit status and returns its output."""

    def invoke_cli(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result.output

    return invoke_cli


@pytest.fixture
def small_chunks(monkeypatch):
    """Force many chunks on both axes, many batches and many tiles on small inputs."""
    monkeypatch.setattr(layout, "MIN_ROWS", 64)
    monkeypatch.setattr(layout, "ROW_BYTES", 1)
    monkeypatch.setattr(layout, "CHUNK_BYTES", 64 * 2 * 100)
    monkeypatch.setattr(genotype_matrix, "MAX_BATCH_ROWS", 32)
    monkeypatch.setattr(gram, "MAX_EDGE", 96)
    monkeypatch.setattr(gram, "MAX_GPU_EDGE", 96)


@pytest.fixture
def on_gpu(monkeypatch):
    """Enable the GPU backend, with a fake CuPy if the machine has no GPU."""
    if not has_gpu():
        install_fake_gpu(monkeypatch)
    with dask.config.set({"daskgen.gpu": True}):
        yield


@pytest.fixture(params=["fast", "portable", "gpu"])
def backend(request):
    if request.param == "gpu":
        request.getfixturevalue("on_gpu")
    with dask.config.set({"daskgen.kernels": request.param.replace("gpu", "auto")}):
        yield request.param


@pytest.fixture(scope="session")
def calls():
    """600 variants x 301 samples, with every kind of variant and call."""
    return make_random_calls(600, 301, seed=1)


@pytest.fixture
def ingest_calls(tmp_path):
    """Return a function that writes `calls` as a VCF, ingests it and returns the Dataset."""

    def ingest_as_vcf(calls, name="cohort", **options):
        write_vcf(tmp_path / f"{name}.vcf", calls, **options)
        return dg.ingest(tmp_path / f"{name}.vcf", tmp_path / f"{name}.vcz")

    return ingest_as_vcf
