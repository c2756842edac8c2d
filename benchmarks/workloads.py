"""A simulated cohort in each format that a side reads, made on first use and cached."""

import math
import subprocess
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import imputed
from daskgen import simulate
from daskgen.dataset.store import open_store

_MIN_SAMPLES = 500
_MIN_VARIANTS = 5_000  # PCAone aborts on 2,000


class Workload:
    """The files of one cohort. Asking for one also brings it into the page cache.

    `name` is a workload of `daskgen.simulate`, with "-complete" appended for no missing calls,
    or "-dosage" for imputed dosages (in `store` and `pgen` only).
    `scale` shrinks both axes. `divisor` shrinks only the variants, for a slow peer.
    """

    def __init__(self, name: str, divisor: int, scale: float, cache: Path, plink2: str) -> None:
        full = simulate.workload(name.partition("-")[0])
        self._is_imputed = name.endswith("-dosage")
        self.cohort = replace(
            full,
            n_samples=max(_MIN_SAMPLES, round(full.n_samples * math.sqrt(scale))),
            n_variants=max(_MIN_VARIANTS, round(full.n_variants * scale)) // divisor,
            missing_rate=0.0 if "-" in name else full.missing_rate,
        )
        self._name = name if divisor == 1 else f"{name}-1in{divisor}"
        self._directory = cache if scale == 1 else cache / f"scale-{scale:g}"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._plink2 = plink2

    @cached_property
    def store(self) -> Path:
        """Written anew in every run, since its layout is part of the code being measured."""
        path = self._directory / f"{self._name}.vcz"
        if self._is_imputed:
            imputed.write_store(self.cohort, path)
        else:
            self.cohort.to_store(path, overwrite=True)
        return path

    @property
    def vcf(self) -> Path:
        # as bgzip
        return self._ensure_cached("vcf.gz", lambda path: self.cohort.to_vcf(path, level=6))

    @property
    def indexed_vcf(self) -> Path:
        vcf = self.vcf
        if not Path(f"{vcf}.tbi").exists():
            subprocess.run(["tabix", vcf], check=True)
        return vcf

    @property
    def pgen(self) -> Path:
        """The prefix of the PLINK 2 files."""
        if self._is_imputed:
            return self._ensure_cached("plink2", partial(imputed.write_pgen, self.cohort))
        return self._ensure_cached("plink2", lambda prefix: self._convert("--make-pgen", prefix))

    @property
    def bed(self) -> Path:
        """The prefix of the PLINK 1 files."""
        return self._ensure_cached("plink1", lambda prefix: self._convert("--make-bed", prefix))

    @property
    def pheno(self) -> Path:
        """A table of the covariates, and of the traits `linear` and `logistic`."""
        return self._ensure_cached("pheno.tsv", self._write_phenotypes)

    @property
    def covariates(self) -> str:
        return ",".join(simulate.covariates(self.cohort).columns)

    def _ensure_cached(self, suffix: str, write: Callable[[Path], None]) -> Path:
        path = self._directory / f"{self._name}.{suffix}"
        if not any(self._directory.glob(f"{path.name}*")):
            with TemporaryDirectory(dir=self._directory) as staging:
                write(Path(staging, path.name))
                for file in Path(staging).iterdir():
                    file.replace(self._directory / file.name)
        for file in self._directory.glob(f"{path.name}*"):
            with file.open("rb") as content:
                while content.read(2**24):
                    pass
        return path

    def _convert(self, action: str, prefix: Path) -> None:
        command = [self._plink2, "--silent", "--vcf", str(self.vcf), action, "--out", str(prefix)]
        subprocess.run(command, check=True)

    def _write_phenotypes(self, path: Path) -> None:
        ds, covariates = open_store(self.store), simulate.covariates(self.cohort)
        n_causal = min(10, math.ceil(self.cohort.n_variants / 100))
        traits = {
            family: simulate.trait(ds, family=family, n_causal=n_causal, covariates=covariates)
            for family in ("linear", "logistic")
        }
        table = covariates.assign(**{family: trait.values for family, trait in traits.items()})
        table.to_csv(path, sep="\t", index_label="IID", float_format="%.8g")
