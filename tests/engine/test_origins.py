import gc
import logging

import dask.array as da
import pytest

import daskgen as dg
from daskgen.dataset.stored_calls import make_call_readers
from daskgen.engine.origins import get_origin, register_origin


@pytest.mark.parametrize("read", [dg.GenotypeMatrix, make_call_readers])
def test_fallback_logs_one_debug_line(calls, ingest_calls, caplog, read):
    ds = ingest_calls(calls)
    caplog.set_level(logging.DEBUG, "daskgen")
    read(dg.select(ds, variants=slice(5, None)))
    assert "no fast path" not in caplog.text
    read(ds.isel(variants=slice(5, None)))
    (record,) = (record for record in caplog.records if "no fast path" in record.message)
    assert record.levelno == logging.DEBUG and "call_genotype" in record.message


def test_origin_fields_merge_and_expire_with_graph():
    data = da.zeros(3, name="registered")
    register_origin(data, stored_array="array")
    register_origin(data, source="source")
    assert (get_origin(data).stored_array, get_origin(data).source) == ("array", "source")
    assert get_origin(data + 1).source is None
    del data
    gc.collect()
    assert get_origin(da.zeros(3, name="registered")).source is None
