"""Simulated omics features, in correlated blocks."""

import numpy as np
import xarray as xr

from daskgen.batching import iter_slices
from daskgen.dataset.labels import make_provenance_attrs, make_string_variable
from daskgen.engine.resources import get_current_workers
from daskgen.errors import check_range

_BATCH_CELLS = 1 << 20
_MAX_BLOCK_SIZE = 500
_SHARED_VARIANCE = 0.03


def omics(n_samples: int = 705, n_features: int = 100_000, *, seed: int = 0) -> xr.DataArray:
    """Simulate normal features in shuffled, correlated blocks with unequal means and scales.

    Block sizes are log-normal, with a median of 5 and a maximum of 500. The correlation within a
    block is between 0.15 and 0.9, and one weak factor is common to all features.

    Parameters
    ----------
    n_samples, n_features
        The table's size.
    seed
        The random seed.

    Returns
    -------
    A float32 DataArray (samples, features) with `sample_id`, `feature_id` and `feature_block`.

    Raises
    ------
    DaskgenError
        If the table exceeds the memory budget.

    Examples
    --------
    >>> dg.simulate.omics(60, 40).shape
    (60, 40)
    """
    check_range("n_samples", n_samples, 1, 1e9, integer=True)
    check_range("n_features", n_features, 1, 1e9, integer=True)
    check_range("seed", seed, 0, 2**63, integer=True)
    get_current_workers().reserve_client_memory(
        5 * n_samples * n_features, "The table", "lower n_samples or n_features"
    )
    rng = np.random.default_rng(seed)
    sizes = np.ceil(rng.lognormal(1.5, 1.2, n_features)).clip(1, _MAX_BLOCK_SIZE).astype(int)
    sizes = sizes[: np.searchsorted(np.cumsum(sizes), n_features) + 1]
    blocks = rng.permutation(np.repeat(np.arange(len(sizes)), sizes)[:n_features])
    factors = rng.standard_normal((len(sizes), n_samples), np.float32)
    common_factor = rng.standard_normal(n_samples, np.float32)
    block_correlation = rng.uniform(0.15, 0.9, len(sizes))[blocks]
    mean = rng.normal(0, 0.5, len(sizes))[blocks] + rng.normal(0, 0.1, n_features)
    scale = np.exp(rng.normal(0, 0.2, len(sizes))[blocks])
    scale *= np.exp(rng.normal(0, 0.1, n_features))
    variance_fractions = np.array(
        [
            1 - block_correlation,
            block_correlation - _SHARED_VARIANCE,
            np.full(n_features, _SHARED_VARIANCE),
        ]
    )
    loadings = np.vstack([scale * np.sqrt(variance_fractions), mean]).astype(np.float32)[:, :, None]

    values = np.empty((n_features, n_samples), np.float32)
    for rows in iter_slices(n_features, _BATCH_CELLS // n_samples):
        noise_loading, block_loading, common_loading, intercept = loadings[:, rows]
        noise = rng.standard_normal(values[rows].shape, np.float32)
        values[rows] = (
            noise_loading * noise
            + block_loading * factors[blocks[rows]]
            + common_loading * common_factor
            + intercept
        )
    coords = {
        "sample_id": make_string_variable("samples", [f"S{i + 1}" for i in range(n_samples)]),
        "feature_id": make_string_variable("features", [f"f{i + 1}" for i in range(n_features)]),
        "feature_block": xr.Variable("features", blocks),
    }
    attrs = make_provenance_attrs("simulate.omics", seed=seed)
    return xr.DataArray(values.T, coords, ("samples", "features"), "omics", attrs)
