"""The docstrings of the public API: their sections, and their examples as doctests."""

import doctest
import inspect
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

import daskgen as dg

PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}".removeprefix("daskgen."): getattr(module, name)
    for module in (dg, dg.pedigree, dg.plot, dg.simulate)
    for name in module.__all__
    if callable(getattr(module, name))
}
FUNCTION_NAMES = [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)]


@pytest.fixture(scope="module")
def example_namespace(tmp_path_factory):
    """The names that examples use: 200 samples x 1,000 variants on contigs 1 and 2."""
    store = tmp_path_factory.mktemp("examples") / "cohort.vcz"
    cohort = dg.simulate.cohort(200, 1000, n_contigs=2, related_fraction=0.2, seed=1)
    cohort.to_store(store)
    ds = dg.open_store(store)
    pheno = dg.simulate.covariates(cohort, 2).assign(
        height=170 + 7 * dg.simulate.trait(ds, n_causal=3, heritability=0.5).values,
        asthma=dg.simulate.trait(ds, family="logistic", n_causal=3, prevalence=0.3).values,
        population=cohort.samples["population"],
    )
    hits = dg.gwas(ds, pheno["height"], family="linear")
    return {"dg": dg, "np": np, "ds": ds, "pheno": pheno, "pcs": dg.pca(ds, 4), "hits": hits}


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_public_function_documents_examples(name):
    assert re.search(r"^Examples\n-+\n.*>>> ", inspect.getdoc(PUBLIC_OBJECTS[name]), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_examples_match_output(name, example_namespace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring = inspect.getdoc(PUBLIC_OBJECTS[name])
    example = doctest.DocTestParser().get_doctest(docstring, example_namespace, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    result = runner.run(example)
    plt.close("all")
    assert result.failed == 0
