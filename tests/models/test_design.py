import numpy as np
import pandas as pd
import pytest
import xarray as xr

from daskgen.errors import DaskgenError
from daskgen.models.design import build_designs, get_trait_names

N = 40
IDS = np.array([f"s{i}" for i in range(N)])


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(N, 4)), IDS, ["y", "z", "age", "bmi"])
    return numbers.assign(site=np.resize(["b", "a", "c"], N), smoker=np.arange(N) % 2 == 0)


def build_linear_designs(traits, covariates=None):
    return build_designs(IDS, traits, covariates, binary=False)


def build_binary_design(values):
    trait = pd.Series([values[i % len(values)] for i in range(N)], IDS)
    return build_designs(IDS, trait, None, binary=True)[0]


def test_design_joins_inputs_by_sample_id(table, caplog):
    scores = np.random.default_rng(1).normal(size=(N, 2))
    pcs = xr.Dataset(
        {"sample_pca_projection": (("samples", "components"), scores[::-1])},
        {"sample_id": ("samples", IDS[::-1])},
    )
    shuffled = table.sample(frac=1, random_state=1)
    indicators = [table.site == "b", table.site == "c", table.smoker]
    expected = np.column_stack([np.ones(N), table.age, *indicators, scores])
    for components in (pcs, pcs.reset_coords(), pcs["sample_pca_projection"]):
        (design,) = build_linear_designs(
            shuffled.y, [table.age, shuffled[["site", "smoker"]], components]
        )
        np.testing.assert_array_equal(design.covariates, expected)
        np.testing.assert_array_equal(design.response[:, 0], table.y)
    assert design.columns == ("intercept", "age", "site=b", "site=c", "smoker=True", "PC1", "PC2")
    assert "y: N = 40" in caplog.text
    assert "intercept, age, site=b" in caplog.text


def test_design_samples_and_levels_are_per_trait(table):
    traits = table[["y", "z", "bmi"]].assign(z=table.z.mask(table.site == "a"))
    age = table.age.astype("Float64").mask(IDS == "s0")
    first, second = build_linear_designs(traits, [age, table.site.astype("category")])
    assert (first.traits, second.traits) == (("y", "bmi"), ("z",))
    np.testing.assert_array_equal(first.samples, IDS != "s0")
    np.testing.assert_array_equal(second.samples, (IDS != "s0") & (table.site != "a"))
    np.testing.assert_array_equal(second.response[:, 0], table.z[second.samples])
    assert second.columns == ("intercept", "age", "site=c")


def test_design_partial_overlap_is_logged(table, caplog):
    table = table.rename(index={"s3": "S3"})
    (design,) = build_linear_designs(table.y, table[["smoker", "site"]])
    assert design.samples.sum() == 39
    assert "39 of 40" in caplog.text
    assert "genotypes: 1 ('s3')" in caplog.text
    assert "traits: 1 ('S3')" in caplog.text


def test_design_integer_ids_match_as_strings(table):
    trait = table.y.set_axis(pd.Index(np.arange(N)[::-1], name="eid"))
    (design,) = build_designs(np.arange(N).astype(str), trait, None, binary=False)
    np.testing.assert_array_equal(design.response[:, 0], table.y[::-1])


def test_design_fid_is_used_only_for_matching(table):
    table = table.assign(FID="f")
    paired = np.array([f"f_{iid}" for iid in IDS])
    (design,) = build_designs(paired, table[["FID", "y"]], table[["FID", "age"]], binary=False)
    assert (design.traits, design.columns) == (("y",), ("intercept", "age"))


def test_trait_names_exclude_fid_and_have_default(table):
    assert get_trait_names(table[["z", "y"]].assign(FID="f")) == ["z", "y"]
    assert get_trait_names(table.y.rename(None)) == ["trait"]


def test_design_integer_coded_covariate_warns(table, caplog):
    build_linear_designs(
        table.y, pd.DataFrame({"batch": np.arange(N) % 5, "sex": np.arange(N) % 2}, IDS)
    )
    assert "'batch' has only 5" in caplog.text
    assert "'sex' has only" not in caplog.text


def test_design_many_traits_log_summary(caplog):
    build_linear_designs(pd.DataFrame(np.random.default_rng(2).normal(size=(N, 100)), IDS))
    assert caplog.messages == ["100 traits: N = 40 each.", "Design columns: intercept."]


def test_design_rank_is_scale_invariant(table):
    (design,) = build_linear_designs(table.y, [table.age * 1e-12, table.bmi + 1e7])
    assert design.columns == ("intercept", "age", "bmi")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda t: (t.y.to_numpy(),), "not ndarray.*never by position"),
        (lambda t: (t.y, [t.age.to_numpy()]), "covariates must be a pandas"),
        (lambda t: (t.y.reset_index(drop=True),), "not row numbers"),
        (lambda t: (t.y.reset_index(drop=True).sort_values(),), "not row numbers"),
        (lambda t: (t.y, xr.DataArray(np.ones((N, 2)))), "must be a PCA result"),
        (lambda t: (t.y.rename({"s1": "s0"}),), "repeat in the traits: 's0'"),
        (lambda t: (t.y.rename(str.upper),), "0 of 40.*'s0'.*'S0'"),
        (lambda t: (t.y.rename(lambda i: i if i == "s9" else i.upper()),), "1 of 40.*'s0'.*'S0'"),
        (lambda t: (t.y, t.age * np.nan), "Too few samples: 0.*'age' is missing for 40"),
        (lambda t: (t.y, pd.Series(IDS, IDS, name="tube")), "'tube' has 40 categories"),
        (lambda t: (t[[]],), "No trait"),
        (lambda t: (t.y, [t.age, t.age]), "covariates, 'age' repeats"),
        (lambda t: (t.y, t), "'y' is both a trait and a covariate"),
        (lambda t: (t.y * 0 + 0.1,), "trait 'y' is constant"),
        (lambda t: (t.y, t.age * 0 + 0.1), "covariate 'age' is constant"),
        (lambda t: (t.y[t.site == "a"], t.site), "'site' is constant among the 13"),
        (lambda t: (t.site,), "'site' is text.*'a', 'b', 'c'"),
        (lambda t: (t.y, t.age.mask(IDS == "s1", np.inf)), "'age' is infinite for 1"),
        (lambda t: (t.y, pd.Series(pd.date_range("2020", periods=N), IDS)), "holds datetime"),
        (lambda t: (t.y, t.age.astype(str).mask(IDS == "s1", "old")), "40 categories.*'old'"),
        (
            lambda t: (t.y, [t.age, t.z, t.bmi, (t.age - 3 * t.bmi + 1).rename("sum")]),
            "'sum' is collinear with 'age', 'bmi' among",
        ),
        (
            lambda t: (t.y, [t.site, (t.site == "a").rename("north")]),
            "'north=True' is collinear with 'site=b', 'site=c'",
        ),
        (
            lambda t: ((2 * t.age + 1).rename("twice"), t[["bmi", "age"]]),
            r"'twice' is wholly explained by 'age'\.",
        ),
    ],
)
def test_design_invalid_input_raises(table, arguments, message):
    with pytest.raises(DaskgenError, match=message):
        build_linear_designs(*arguments(table))


def test_design_duplicate_genotype_samples_raises(table):
    with pytest.raises(DaskgenError, match="repeat in the genotypes: 's0'"):
        build_designs(np.append(IDS, "s0"), table.y, None, binary=False)


@pytest.mark.parametrize(
    ("control", "case", "coding"),
    [
        (0, 1, "1 = case, 0 = control"),
        (1.0, 2.0, "2 = case, 1 = control"),
        ("1", "2", "2 = case"),
        (False, True, "true = case"),
        ("Control", "CASE", "case = case"),
        ("no", "Yes", "yes = case"),
        ("unaffected", "affected", "affected = case"),
    ],
)
def test_design_case_codings_are_recognized(control, case, coding, caplog):
    design = build_binary_design([case, control, control, None])
    np.testing.assert_array_equal(design.response[:, 0], [1, 0, 0] * 10)
    assert f"N = 30, 10 cases, 20 controls ({coding}" in caplog.text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 1, 2], "'0', '1', '2'.*If 0 means missing"),
        ([1, 2, -9], "'-9', '1', '2'"),
        (["F", "M"], "'F', 'M'"),
        (["case", "no"], "'case', 'no'"),
        ([0.5, 1.5], "linear family"),
        ([1], "constant"),
    ],
)
def test_design_ambiguous_case_coding_raises(values, message):
    with pytest.raises(DaskgenError, match=message):
        build_binary_design(values)
