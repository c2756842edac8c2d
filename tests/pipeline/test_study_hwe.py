import numpy as np
import pandas as pd
import pytest

import daskgen as dg
from reference import make_dataset, make_sample_ids


@pytest.mark.parametrize(("baseline_hazard", "is_case_control"), [(0.01, True), (0.5, False)])
def test_study_cox_keeps_recessive_hit_and_drops_artifact(
    baseline_hazard, is_case_control, tmp_path, stub_report
):
    rng = np.random.default_rng(0)
    calls = (rng.random((30, 20_000, 2)) < 0.4).astype(np.int8)
    calls[1, :, 1] = calls[1, :, 0]  # heterozygotes are miscalled
    time = rng.exponential(1 / (baseline_hazard * np.where(calls[0].all(axis=1), 20, 1)))
    has_event, rows = time < 1, np.arange(2000)
    if is_case_control:
        rows = np.r_[np.flatnonzero(has_event)[:700], np.flatnonzero(~has_event)[:700]]
    columns = {"time": time[rows].clip(max=1), "event": has_event[rows].astype(int)}
    table = pd.DataFrame(columns, make_sample_ids(len(rows)))
    options = {"family": "cox", "event": "event", "n_components": 0, "max_kinship": 0.5}
    result = dg.study(make_dataset(calls[:, rows]), table, traits="time", out=tmp_path, **options)
    exclusions = pd.read_table(tmp_path / "exclusions.tsv")
    assert exclusions.set_index("id").reason.to_dict() == {"v1": "hardy_weinberg"}
    assert result.variant_neg_log10_p[0, 0] > 20


def test_qc_backcross_keeps_markers_and_drops_artifacts():
    calls = np.zeros((1000, 500, 2), np.int8)
    calls[..., 1] = np.random.default_rng(0).integers(2, size=(1000, 500))
    calls[0, :, 1] = 1  # collapsed paralogs: every call is heterozygous
    calls[1, :, 0] = calls[1, :, 1]
    ds = make_dataset(calls)
    assert dg.variant_stats(ds).variant_hwe_p_value.max() < 1e-6
    assert dg.exclusions(dg.qc(ds)).id.tolist() == ["v0", "v1"]
