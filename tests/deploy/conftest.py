import pytest
from deployment import DEPLOY, Host, ReferenceStudy, require_programs

from reference import make_phenotypes, make_random_calls, write_vcf


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    study = ReferenceStudy(tmp_path_factory.mktemp("study"))
    for contig in (1, 2):
        calls = make_random_calls(150, 60, seed=contig)
        write_vcf(study.directory / f"chr{contig}.vcf", calls, contigs=(str(contig),))
    make_phenotypes(60).to_csv(study.directory / "phenotypes.tsv", sep="\t")
    Host().run(*study.build_command(study.directory / "threads"))
    return study


@pytest.fixture(scope="session")
def make_certificate(tmp_path_factory):
    """Return a function that creates a certificate and returns its Dask configuration file."""
    require_programs("openssl")

    def create_certificate():
        directory = tmp_path_factory.mktemp("keys") / "tls"
        Host().run(DEPLOY / "make-certificate.sh", directory)
        return directory / "dask.yaml"

    return create_certificate
