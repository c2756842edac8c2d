"""Mutate valid input files at random and read them. Only DaskgenError may be raised.

`make fuzz` runs this with bounds checking in every kernel, under time and memory limits. A target
and a seed determine a case, so `run_case` reproduces any failure.
"""

import argparse
import faulthandler
import gzip
import io
import itertools
import logging
import random
import re
import resource
import sys
import time
import traceback
from collections import Counter
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import numpy as np
import openpyxl
import pytest

import daskgen as dg
from daskgen.dataset.sumstats import read_associations
from daskgen.dataset.variant_sets import resolve_variant_sets
from daskgen.io.formats import bgzf
from daskgen.io.formats.base import ReadOptions
from daskgen.io.formats.vcf import open_vcf
from daskgen.io.formats.vcf_fields import select_fields
from daskgen.io.location import Location
from daskgen.io.tables.samples import read_ids
from daskgen.io.tables.weights import read_weights
from daskgen.kernels.jit import kernel
from daskgen.kernels.simd import get_word
from daskgen.kinship.grm_input import open_user_grm
from reference import format_vcf, make_dataset, make_random_calls

CASE_TIMEOUT_SECONDS, MEMORY_BYTES = 120, 4 << 30  # the first case of a target compiles its kernels

TOKENS = [
    *(bytes([byte]) for byte in b"\t\n\r ,;:|/.-+#=\"'<>\\eE019\0\x1f\x85\xff"),
    *b"nan inf -inf infi NA -9 1e999 1e-999 0x10 2147483648 99999999999999999999 1,5 ./. 0|1|1 "
    b"GT DS GT:DS END= IID FID ## \xef\xbb\xbf \xc2\xb2 \xd9\xa3 \xe2\x80\xa8 2020-01-31".split(),
    b"",
    b"\r\n",
    b"0|0\t" * 40,
    b"0/" * 70 + b"0",
    b"A," * 300 + b"A",
    b"x" * 200_000,
]

FIELDS_VCF = b"""\
##fileformat=VCFv4.3
##contig=<ID=1,length=1000>
##FILTER=<ID=low,Description="Low, or \\"poor\\"">
##INFO=<ID=AF,Number=A,Type=Float,Description="">
##INFO=<ID=DB,Number=0,Type=Flag,Description="">
##INFO=<ID=GENE,Number=.,Type=String,Description="">
##FORMAT=<ID=DS,Number=A,Type=Float,Description="">
##FORMAT=<ID=DP,Number=1,Type=Integer,Description="">
##FORMAT=<ID=PL,Number=G,Type=Integer,Description="">
##FORMAT=<ID=FT,Number=1,Type=String,Description="">
#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c
1 10 v1 A C 9.5 PASS AF=0.5;DB GT:DS:DP:PL 0|1:1:7:9,0,9 1/1:1.9:.:. ./.
1 20 . AT A,ATT . low GENE=x,y;AF=.1,2e-1 GT:DS:PL:FT 1/2:1,1:1,2,3,4,5,6:ok 0:0,0 2|.:.
X 30 v3 G <DEL> 1e2 . END=99 GT 0 1 0/1
""".replace(b" ", b"\t")

TABLE = """\
FID,IID,height,asthma,site,note
f1,a,171.5,case,north,"one, two"
f1,b,NA,control,south,
f2,c,1.6e2,case,north,x
f3,007,-9,control,east,y
"""
WEIGHTS = b"""\
#genome_build=GRCh38
rsID chr_name chr_position effect_allele other_allele effect_weight
v1 1 10 C A 0.5
v2 1 20 A AT -1e-2
v3 X 30 T G 0.25
""".replace(b" ", b"\t")
HITS = b"""\
chromosome base_pair_location effect_allele other_allele beta standard_error \
effect_allele_frequency neg_log_10_p_value variant_id n status
1 10 C A 0.5 0.1 0.2 6.2 v1 100 tested
1 20 A AT NA NA 0.01 NA v2 99 low_mac
""".replace(b" ", b"\t")
SETS = [
    ("a.bed", b"track name=genes\n1\t0\t4\tA\nchr1\t2\t6\tA\n2\t6\t12\tB\n"),
    ("a.csv", b"set,variant_id,weight,annotation\nA,v0,1.5,lof\nA,1:2:A:C,2,lof\nB,v7,-1,other\n"),
    ("a.csv", b"chr;start;end;gene\n1;1;3;A\n1;3;3;B\n2;7;12;B\n"),
    ("a.SetID", b"A v0\nA v1\nA v2\nB v2\nB v11\n"),
    ("a.setlist", b"A 1 1 v0,v1,v2\nB 1 3 v2,v11\n"),
    ("a.txt", b"A 1 1 A C 1\nA 1 2 A C 2\nB 2 12 C A 0.5\n"),
]
FAM = b"f a 0 0 1 2\nf b 0 0 2 1\nf c a b 2 -9\n"
PEDIGREE_FILES = {
    "path": b"""\
Pedigree,Person,Father,Mother,Sex,Twin,North,South,ill,ABO,M,G
f,a,0,0,M,,1,0,2,A,1/2,p
f,b,0,0,F,,0.5,0.5,1,B,2/3,p/q
f,c,a,b,M,,,,2,AB,1/3,q
f,d,a,b,F,,,,1,O,,p/p
f,e,c,d,F,t,,,2,A,1/2,p/q
f,g,c,d,F,t,,,0,,1/2,
h,a,x,0,F,,,,2,O,3/3,q/q
""",
    "loci": b"""\
Locus,Allele,Chromosome,MaleMorgans,FemaleMorgans,North,South
ABO,A,9,0.1,0.2,0.3,0.2
ABO,B,9,0.1,0.2,0.1,0.2
ABO,O,9,0.1,0.2,0.6,0.6
M,1,9,0.2,0.4,0.5,0.1
M,2,9,0.2,0.4,0.3,0.1
M,3,9,0.2,0.4,0.2,0.8
G,p,X,0,0,0.5,0.5
G,q,X,0,0,0.5,0.5
""",
    "phenotypes": b"""\
Locus,Phenotype,Genotypes,Penetrance
ABO,A,"A/A,A/O",1
ABO,B,"B/B,B/O",0.9
ABO,AB,A/B,1
ABO,O,O/O,1
""",
}
BIM = b"1\tv1\t0\t10\tC\tA\n1\tv2\t0.5\t20\tA\tAT\nX\tv3\t0\t30\tT\tG\n"


def mutate_text(data, rng):
    """Return `data` after a few random edits, most of which preserve cell and line boundaries."""
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        cells, lines = re.split(rb"([\t\n ,;:=<>])", data), data.splitlines(keepends=True) or [b""]
        offset, cell = rng.randrange(len(data) + 1), rng.randrange(len(cells))
        line, source_line = rng.randrange(len(lines)), rng.randrange(len(lines))
        match rng.randrange(10):
            case 0:
                data = data[:offset] + rng.randbytes(1) + data[offset + 1 :]
            case 1:
                data = data[:offset] + rng.choice(TOKENS) + data[offset:]
            case 2:
                data = data[:offset] + data[offset + rng.choice([1, 2, 9, 70, len(data)]) :]
            case 3 | 4 | 5:
                data = b"".join([*cells[:cell], rng.choice(TOKENS), *cells[cell + 1 :]])
            case 6 | 7:
                data = b"".join([*cells[:cell], rng.choice(cells), *cells[cell + 1 :]])
            case 8:
                data = b"".join([*lines[:line], lines[source_line], *lines[line:]])
            case _:
                data = b"".join(lines[:line] + lines[line + rng.choice([1, 1, 5]) :])
    return data


def flip_bits(data, rng):
    """Return `data` with a few bits flipped, and possibly truncated."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 9])):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data[: rng.randrange(8 * len(data))])


@cache
def make_vcf(n_samples):
    phased = np.arange(12)[:, None] % 2 == 0
    return format_vcf(
        make_random_calls(12, n_samples, 0), contigs=("1", "2"), phased=phased
    ).encode()


def compress_bgzf(text, rng):
    size, level = rng.choice([97, 700, 60_000]), rng.choice([0, 1, 6])
    size = max(size, len(text) // 50)
    blocks = (
        bgzf.compress_bgzf(text[offset : offset + size], level)
        for offset in range(0, len(text), size)
    )
    return b"".join(blocks) + bgzf.END_OF_FILE


@cache
def make_workbook():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for line in TABLE.replace('"one, two"', "one").splitlines():
        book.active.append(line.split(","))
    book.save(file)
    return file.getvalue()


def write_file(path, data):
    path.write_bytes(data)
    return path


def read_vcf(directory, data, rng, fields=()):
    """Parse `data` in small partitions; in 20% of cases, also ingest and analyze it."""
    path, split = write_file(directory / "a.vcf", data), rng.random() < 0.7
    source = open_vcf(Location.from_path(path))
    request = ReadOptions(
        None, select_fields(fields, source.header.fields), split, len(data) // 3 + 1
    )
    for partition in source.make_partitions(request):
        list(partition())
    if rng.random() < 0.2:
        ds = dg.ingest(path, directory / "a.vcz", fields=fields, split_multiallelics=split)
        dg.variant_stats(ds.compute())


def fuzz_vcf_calls(directory, rng):
    text = mutate_text(make_vcf(rng.choice([1, 15, 16, 17, 32, 33, 64, 130])), rng)
    read_vcf(directory, rng.choice([text, gzip.compress(text), compress_bgzf(text, rng)]), rng)


def fuzz_vcf_fields(directory, rng):
    fields = rng.sample(["AF", "DB", "GENE", "DP", "PL", "FT"], rng.randrange(5))
    read_vcf(directory, mutate_text(FIELDS_VCF, rng), rng, fields)


def fuzz_compressed_vcf(directory, rng):
    text = make_vcf(rng.choice([17, 130]))
    data = compress_bgzf(text, rng) if rng.random() < 0.9 else gzip.compress(text, mtime=0)
    read_vcf(directory, rng.choice([flip_bits, flip_bits, mutate_text])(data, rng), rng)


def fuzz_plink_labels(directory, rng):
    files = {"fam": FAM, "bim": BIM, "bed": b"\x6c\x1b\x01\x38\x0b\x2f"}
    mutated_file = rng.choice(["fam", "bim", "bim"])
    for suffix, data in files.items():
        write_file(
            directory / f"a.{suffix}", mutate_text(data, rng) if suffix == mutated_file else data
        )
    dg.ingest(directory / "a.bed", directory / "a.vcz")


def fuzz_table(directory, rng):
    text = TABLE.replace(",", rng.choice(",\t; ")).encode()
    name, data = rng.choice([("a.txt", text)] * 4 + [("a.fam", FAM), ("a.psam", b"#" + text)])
    rng.choice([dg.read_table, dg.read_table, read_ids])(
        write_file(directory / name, mutate_text(data, rng))
    )


def fuzz_compressed_table(directory, rng):
    data = rng.choice([make_workbook(), gzip.compress(TABLE.encode(), mtime=0)])
    dg.read_table(write_file(directory / "a.xlsx", flip_bits(data, rng)))


def fuzz_sheet(directory, rng):
    with ZipFile(io.BytesIO(make_workbook())) as old, ZipFile(directory / "a.xlsx", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, mutate_text(data, rng) if "sheet1" in name else data)
    dg.read_table(directory / "a.xlsx")


def fuzz_weights(directory, rng):
    list(read_weights(write_file(directory / "a.txt", mutate_text(WEIGHTS, rng)), None, None))


def fuzz_associations(directory, rng):
    read_associations(write_file(directory / "a.tsv", mutate_text(HITS, rng)))


def fuzz_gcta_matrix(directory, rng):
    files = {
        "id": b"f\ta\nf\tb\ng\tc\n",
        "bin": np.array([1, 0.5, 1, 0, 0, 1], "<f4").tobytes(),
        "sp": b"0\t0\t1\n1\t0\t0.5\n1\t1\t1\n2\t2\t1\n",
    }
    storage_format = rng.choice(["bin", "sp"])
    mutated_file = rng.choice(["id", storage_format])
    mutate = flip_bits if mutated_file == "bin" else mutate_text
    for suffix, data in files.items():
        write_file(
            directory / f"a.grm.{suffix}", mutate(data, rng) if suffix == mutated_file else data
        )
    grm = open_user_grm(directory / f"a.grm.{storage_format}")
    grm.take(grm.get_sample_ids()).decompose()


def fuzz_sets(directory, rng):
    name, data = rng.choice(SETS)
    ds = make_dataset(np.zeros((12, 3, 2), np.int8), contigs=("1", "2"))
    resolve_variant_sets(ds, write_file(directory / name, mutate_text(data, rng)))


def read_pedigree(directory, rng, mutated_file):
    """Read a mutated pedigree; in some cases, also check that an analysis returns numbers."""
    paths = {
        name: write_file(
            directory / f"{name}.csv", mutate_text(data, rng) if name == mutated_file else data
        )
        for name, data in PEDIGREE_FILES.items()
    }
    if mutated_file == "path" and rng.random() < 0.4:
        paths = {
            "path": rng.choice(
                [paths["path"], write_file(directory / "a.fam", mutate_text(FAM, rng))]
            )
        }
    parsed_pedigree = dg.pedigree.read(**paths)
    match rng.randrange(8):
        case 0:
            option = {rng.choice(["delta7", "x_linked"]): True, "sparse": rng.random() < 0.5}
            assert np.isfinite(dg.pedigree.kinship(parsed_pedigree, **option).stat_kinship).all()
        case 1 | 2:
            assert (dg.pedigree.likelihood(parsed_pedigree).log_likelihood < 1e-9).all()
        case 3:
            disease = dg.pedigree.Disease("ill", (0.1, 0.9, 0.9))
            assert (
                dg.pedigree.location_scores(parsed_pedigree, disease, points=1).lod.notnull().all()
            )
        case 4:
            dg.pedigree.drop_into_store(parsed_pedigree, None, directory / "a.vcz")


def fuzz_pedigree(directory, rng):
    read_pedigree(directory, rng, "path")


def fuzz_loci(directory, rng):
    read_pedigree(directory, rng, "loci")


def fuzz_phenotypes(directory, rng):
    read_pedigree(directory, rng, "phenotypes")


TARGETS = {
    target.__name__.removeprefix("fuzz_"): target
    for target in (
        fuzz_vcf_calls,
        fuzz_vcf_fields,
        fuzz_compressed_vcf,
        fuzz_plink_labels,
        fuzz_table,
        fuzz_compressed_table,
        fuzz_sheet,
        fuzz_weights,
        fuzz_associations,
        fuzz_pedigree,
        fuzz_loci,
        fuzz_phenotypes,
        fuzz_sets,
        fuzz_gcta_matrix,
    )
}


def run_case(target, seed):
    """Run one case, and return whether the mutated file was read without an error."""
    with TemporaryDirectory() as directory:
        try:
            TARGETS[target](Path(directory), random.Random(seed))
        except dg.DaskgenError:
            return False
    return True


@kernel
def read_out_of_bounds(data):
    return get_word(data, len(data) - 7)


def main():
    with pytest.raises(IndexError):  # or NUMBA_BOUNDSCHECK=1 is not set
        read_out_of_bounds(np.zeros(64, np.uint8)[:32])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=3, help="for each target")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    logging.getLogger("daskgen").setLevel(logging.ERROR)
    faulthandler.enable()
    failure_sites = set()
    for target in options.targets:
        outcomes, elapsed_seconds = Counter(), 0
        for seed in itertools.count(options.first_seed):
            faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True)
            start = time.process_time()
            try:
                outcomes["read" if run_case(target, seed) else "refused"] += 1
            except Exception as error:
                outcomes["failed"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                last_frame = [frame for frame in frames if "daskgen" in frame.filename][-1:]
                if (failure_site := f"{type(error).__name__} in {last_frame}") not in failure_sites:
                    print(f"run_case({target!r}, {seed}): {failure_site}: {str(error)[:200]}")
                failure_sites.add(failure_site)
            elapsed_seconds += min(time.process_time() - start, 0.1)
            if elapsed_seconds > options.seconds:
                break
        print(target, dict(outcomes), flush=True)
    return bool(failure_sites)


if __name__ == "__main__":
    sys.exit(main())
