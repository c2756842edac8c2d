"""The likelihood of one matrix and the identity, after rotating by that matrix's eigenvectors.

Every required quantity is a sum of f(eigenvalue) times a product of two columns, for a smooth f.
The products are summed once onto a few dozen interpolation nodes, so the cost of an iteration is
independent of the sample count.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.polynomial import chebyshev

from daskgen.batching import iter_slices
from daskgen.stats.reml.likelihood import LOG_2PI, RemlState, build_symmetric_basis
from daskgen.typing import Array

# In the log of the eigenvalue no f has a pole within pi of the real axis, whatever the variances.
# So 14 Chebyshev nodes interpolate it over a width of 2 to about 1e-11.
_N_NODES, _BIN_WIDTH = 14, 2.0
_CHEBYSHEV_POINTS = chebyshev.chebpts1(_N_NODES)
_CARDINAL_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_CHEBYSHEV_POINTS, _N_NODES - 1))
_BLOCK_VALUES = 1 << 17


def _iter_bins(eigenvalues: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each bin's sample indices, nodes and interpolation weights (nodes x samples)."""
    logs = np.log(np.maximum(eigenvalues, 1e-300))
    labels = np.floor(logs / _BIN_WIDTH)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        low, high = logs[rows].min(), logs[rows].max()
        if high - low < 1e-12:
            yield rows, eigenvalues[rows[:1]], np.ones((1, len(rows)))
        elif len(rows) <= _N_NODES:
            yield rows, eigenvalues[rows], np.eye(len(rows))
        else:
            middle, half_width = (high + low) / 2, (high - low) / 2
            polynomials = chebyshev.chebvander((logs[rows] - middle) / half_width, _N_NODES - 1)
            yield (
                rows,
                np.exp(middle + half_width * _CHEBYSHEV_POINTS),
                _CARDINAL_COEFFICIENTS.T @ polynomials.T,
            )


class SpectralLikelihood:
    """The likelihood of a rotated response. Each row of `groups` holds one fit's column indices."""

    def __init__(
        self,
        eigenvalues: Array,
        response: Array,
        covariates: Array,
        groups: Array,
        reml: bool,
        counts: Array | None = None,
    ) -> None:
        counts = np.ones(len(eigenvalues)) if counts is None else counts
        self.matrix_scales = np.array([np.average(eigenvalues, weights=counts), 1])
        self.ranks = np.array([counts[eigenvalues != 0].sum(), counts.sum()])
        n_traits, c = response.shape[1], covariates.shape[1]
        self._reml, self._df = reml, counts.sum() - c * reml
        trait_indices = groups[:, :, None], groups[:, None, :]
        pairs, pair_indices = np.unique(
            np.maximum(*trait_indices) * n_traits + np.minimum(*trait_indices), return_inverse=True
        )
        first, second = np.divmod(pairs, n_traits)
        columns = np.vstack([covariates.T, response.T])
        step = max(_BLOCK_VALUES // max(_N_NODES * c, len(pairs)), 64)
        parts = []
        for rows, nodes, weights in _iter_bins(eigenvalues / self.matrix_scales[0]):
            xz, yy = np.zeros((len(nodes) * c, len(columns))), np.zeros((len(nodes), len(pairs)))
            for batch in iter_slices(len(rows), step):
                z, w = columns[:, rows[batch]], weights[:, batch]
                xz += (w[:, None] * z[:c]).reshape(len(xz), -1) @ z.T
                yy += w @ (z[c + first] * z[c + second]).T
            parts.append((nodes, weights @ counts[rows], xz.reshape(len(nodes), c, -1), yy))
        nodes, self._counts, xz, yy = map(np.concatenate, zip(*parts, strict=True))
        self._v = np.array([nodes, np.ones_like(nodes)])  # the two matrices' eigenvalues
        self._xx = np.ascontiguousarray(xz[:, :, :c])  # nodes x covariates x covariates
        self._xy = xz[:, :, c:].transpose(2, 0, 1)[groups]  # fits x traits x nodes x covariates
        self._yy = yy.T[pair_indices.reshape(*groups.shape, -1)]  # fits x traits x traits x nodes

    def _compute_weighted_gram(self, weights: Array) -> Array:
        """Compute X' diag(w) X for each w on the last axis of `weights`."""
        n_nodes, c, _ = self._xx.shape
        sums = weights.reshape(-1, n_nodes) @ self._xx.reshape(n_nodes, -1)
        return sums.reshape(*weights.shape[:-1], c, c)

    def evaluate(self, sigma: Array, fits: Array, information: Sequence[str] = ()) -> RemlState:
        (n_fits, _, d, _), (n_nodes, c, _), v = sigma.shape, self._xx.shape, self._v
        # The columns of `transform` are independent linear combinations of the traits.
        cholesky_factor = np.linalg.cholesky(sigma.sum(axis=1))
        whitener = np.linalg.inv(cholesky_factor)
        h2, eigenvectors = np.linalg.eigh(whitener @ sigma[:, 0] @ whitener.mT)
        transform, inverse_transform = whitener.mT @ eigenvectors, cholesky_factor @ eigenvectors
        h2 = h2.clip(0, 1 - 1e-12)[:, :, None]
        w = 1 / (h2 * v[0] + (1 - h2))
        xy = (transform.mT @ self._xy[fits].reshape(n_fits, d, -1)).reshape(n_fits, d, n_nodes, c)
        yy = (transform.mT @ self._yy[fits].reshape(n_fits, d, -1)).reshape(n_fits, d, d, n_nodes)
        yy = transform.mT[:, None] @ yy

        normal_matrix = self._compute_weighted_gram(w)
        covariance = np.linalg.inv(normal_matrix)
        b = (w[:, :, None] @ xy @ covariance)[:, :, 0]
        xr = xy - (b.reshape(-1, c) @ self._xx.reshape(-1, c).T).reshape(xy.shape)
        rr = yy - np.einsum("fjc,flkc->fjlk", b, xy) - np.einsum("flc,fjkc->fjlk", b, xr)
        scale = 2 * np.log(np.einsum("fjj->fj", cholesky_factor)).sum(axis=1) + d * LOG_2PI
        deviance = self._df * scale - np.log(w).sum(axis=1) @ self._counts
        deviance += np.einsum("fjk,fjjk->f", w, rr)
        leverage = np.zeros_like(w)
        if self._reml:
            deviance += np.linalg.slogdet(normal_matrix)[1].sum(axis=1)
            leverage = covariance.reshape(-1, c * c) @ self._xx.reshape(n_nodes, -1).T
            leverage = w * leverage.reshape(w.shape)

        ww = w[:, :, None] * w[:, None]
        quadratic = np.moveaxis((ww * rr) @ v.T, 3, 1)
        trace = ((w * (self._counts - leverage)) @ v.T).mT
        average = expected = np.empty(0)
        basis = (
            transform.mT[:, None] @ build_symmetric_basis(d) @ transform[:, None]
            if information
            else average
        )
        if "average" in information:
            average = self._compute_average_information(basis, w, ww, rr, xr, covariance)
        if "expected" in information:
            expected = self._compute_expected_information(basis, ww, leverage, covariance)
        return RemlState(
            -deviance / 2,
            transform[:, None] @ quadratic @ transform.mT[:, None],
            (transform[:, None] * trace[:, :, None]) @ transform.mT[:, None],
            (inverse_transform @ b).mT,
            # Needed only in a fit's final evaluation, which requests both information types.
            np.einsum("faj,fbj,fjce->fcaeb", inverse_transform, inverse_transform, covariance)
            if len(information) == 2
            else np.empty(0),
            average,
            expected,
        )

    def _compute_average_information(
        self, basis: Array, w: Array, ww: Array, rr: Array, xr: Array, covariance: Array
    ) -> Array:
        """Compute half of (V_i r_l)' P_j (V_h r_m), summed within each pair of parameters."""
        (n_fits, p, d, _), v = basis.shape, self._v
        outer = (w[:, :, None, None] * (v[:, None] * v)).reshape(n_fits, 4 * d, -1)
        direct_products = (outer @ (ww * rr).reshape(n_fits, d * d, -1).mT).reshape(
            n_fits, d, 2, 2, d, d
        )
        fixed_products = ((ww[:, :, None] * v[:, None])[..., None, :] @ xr[:, None, None])[
            ..., 0, :
        ]
        fixed_products = fixed_products.reshape(n_fits, d, 2 * d, -1)
        forms = direct_products.swapaxes(3, 4).reshape(n_fits, d, 2 * d, 2 * d)
        forms = forms - fixed_products @ covariance @ fixed_products.mT
        directions: Array = np.zeros((n_fits, d, 2, p, 2, d))
        directions[:, :, 0, :, 0] = directions[:, :, 1, :, 1] = basis.swapaxes(1, 2)
        directions = directions.reshape(n_fits, d, 2 * p, 2 * d)
        return (directions @ forms @ directions.mT).sum(axis=1) / 2

    def _compute_expected_information(
        self, basis: Array, ww: Array, leverage: Array, covariance: Array
    ) -> Array:
        """Compute half of tr(P_j V_i P_l V_h), summed within each pair of parameters."""
        (n_fits, p, d, _), v = basis.shape, self._v
        residual_weights = ww * (self._counts - leverage[:, :, None] - leverage[:, None])
        traces = (residual_weights[..., None, :] * v) @ v.T
        if self._reml:
            solutions = covariance[:, :, None, None] @ self._compute_weighted_gram(
                ww[..., None, :] * v
            )
            traces += np.einsum("fjlice,fljhec->fjlih", solutions, solutions)
        flat_basis = basis.reshape(n_fits, 1, 1, p, d * d)
        weights = np.moveaxis(traces.reshape(n_fits, d * d, 2, 2, 1), 1, 4)
        return ((flat_basis * weights) @ flat_basis.mT).swapaxes(2, 3).reshape(
            n_fits, 2 * p, 2 * p
        ) / 2
