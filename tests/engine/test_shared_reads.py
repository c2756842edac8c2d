"""How often a tiled Gram matrix reads the genotypes, and which blocks it retains."""

import weakref

import dask
import numpy as np
import pytest

import daskgen as dg
from daskgen.engine.genotype_matrix import EncodedMatrix
from daskgen.engine.gram import TiledGram
from daskgen.engine.gram_tiles import GramTile
from daskgen.engine.resources import get_current_workers
from daskgen.engine.tasks import create_task
from daskgen.io.store.packing import pack_calls
from reference import encode_calls


class RecordingSource:
    """A streaming source that counts the rows read, and tracks the blocks still in memory."""

    has_dosages, is_streaming, read_buffer_bytes = False, True, 0

    def __init__(self, calls):
        self.calls, (self.n_variants, self.n_samples) = calls, calls.shape[:2]
        self.n_rows_read, self.block_references = 0, []

    def read_range(self, variant_range):
        return create_task(RecordingRange, source=self, rows=variant_range)


class RecordingRange:
    def __init__(self, source, rows):
        self.source, self.rows = source, rows

    def __iter__(self):
        for start in self.rows[::100]:
            block = pack_calls(self.source.calls[start : min(start + 100, self.rows.stop)]).copy()
            self.source.n_rows_read += len(block)
            self.source.block_references.append(weakref.ref(block))
            yield block


@pytest.fixture
def compute_gram(calls, small_chunks):
    """Check a Gram matrix. Return the rows read, and the source's state at the first product."""

    def compute(edge):
        source, states = RecordingSource(calls), []

        class RecordingTile(GramTile):
            def enqueue(self, *batch):
                n_blocks = sum(reference() is not None for reference in source.block_references)
                states.append((source.n_rows_read, n_blocks))
                return super().enqueue(*batch)

        with dask.config.set(scheduler="sync"):
            workers = get_current_workers()
        matrix, x = EncodedMatrix(source, dg.Coding(), workers), encode_calls(calls)
        actual, _ = TiledGram(matrix, edge, RecordingTile).gather("Gram")
        np.testing.assert_allclose(actual, x @ x.T, atol=1e-9)
        return source.n_rows_read, *states[0]

    return compute


def test_gram_many_tiles_reads_once_and_releases_blocks(compute_gram, calls):
    n_rows_read, _, n_retained_blocks = compute_gram(edge=96)
    assert n_rows_read == len(calls) and n_retained_blocks == 0


def test_gram_single_tile_streams_genotypes(compute_gram, calls):
    n_rows_read, n_rows_before_first_product, _ = compute_gram(edge=320)
    assert n_rows_before_first_product < n_rows_read == len(calls)
