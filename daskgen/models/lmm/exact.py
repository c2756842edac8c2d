"""The exact mixed-model test under a user-supplied relationship matrix."""

from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from daskgen.engine.blas import use_all_blas_threads
from daskgen.engine.resources import get_local_workers
from daskgen.errors import DaskgenError
from daskgen.kinship.eigendecomposition import GRM_MEMORY_HINT, RelationshipMatrix
from daskgen.kinship.family_blocks import FamilyBlocks
from daskgen.kinship.grm_input import GrmInput, UserGrm, open_user_grm
from daskgen.models.design import Design
from daskgen.models.lmm.dense import DenseCovariance
from daskgen.models.lmm.loco import NO_LOCO_GROUP, MixedNullFits
from daskgen.models.lmm.pql import MixedFit, build_mixed_traits
from daskgen.models.lmm.score import MixedNull
from daskgen.models.lmm.sparse import FamilyCovariance
from daskgen.models.lmm.spectral import SPECTRAL_MIN_TRAITS, SpectralNulls
from daskgen.typing import Array

_MAX_SPARSE_DENSITY = 0.01  # fraction of pairs within families; dense is faster above it


def build_covariance(
    matrix: RelationshipMatrix, n_traits: int
) -> DenseCovariance | FamilyCovariance:
    """Wrap `matrix`, checking that it is positive semidefinite and that its fits fit in memory."""
    n_samples = matrix.values.shape[0]
    if matrix.is_sparse:
        families = FamilyBlocks(matrix.values)
        if families.n_pairs < _MAX_SPARSE_DENSITY * n_samples**2:
            spectrum = matrix.decompose()
            if not spectrum.eigenvalues.all():  # a negative eigenvalue may have been clipped
                families = FamilyBlocks(spectrum.to_sparse_matrix())
            return FamilyCovariance(families)
    description = f"The exact mixed model of {n_samples:,} samples and {n_traits:,} of the traits"
    hint = "give the genotypes as grm= (--mixed)" if matrix.is_sparse else GRM_MEMORY_HINT
    get_local_workers().reserve_client_memory((16 + 2 * n_traits) * n_samples**2, description, hint)
    return DenseCovariance(_densify_grm(matrix) if matrix.is_sparse else matrix.to_dense())


def _densify_grm(matrix: RelationshipMatrix) -> Array:
    """Return `matrix` as dense. A thresholded GRM has its negative eigenvalues set to zero."""
    with suppress(DaskgenError):
        return RelationshipMatrix(matrix.values.toarray(), matrix.name).to_dense()
    spectrum = matrix.decompose()
    vectors = spectrum.vectors.toarray()
    return (vectors * spectrum.eigenvalues) @ vectors.T


def fit_with_user_grm(
    design: Design, ids: Array, grm: GrmInput | UserGrm, *, binary: bool
) -> list[MixedFit]:
    """Return the null fit of each trait of `design`. `ids` lists all genotyped samples."""
    user_grm = grm if isinstance(grm, UserGrm) else open_user_grm(grm)
    covariance = build_covariance(user_grm.take(ids[design.samples]), 4 * len(design.traits))
    with _set_blas_threads(covariance):
        return [trait.fit(covariance) for trait in build_mixed_traits(design, binary)]


def fit_exact_nulls(matrix: RelationshipMatrix, design: Design, *, binary: bool) -> MixedNullFits:
    if not binary and not matrix.is_sparse and len(design.traits) >= SPECTRAL_MIN_TRAITS:
        spectral_nulls = SpectralNulls.fit(design, matrix.decompose())
        return MixedNullFits(
            {NO_LOCO_GROUP: spectral_nulls},
            spectral_nulls.taus.tolist(),
            spectral_nulls.spectrum.eigenvalues.mean(),
        )
    covariance, nulls, taus = build_covariance(matrix, len(design.traits)), [], []
    with _set_blas_threads(covariance):
        for trait in build_mixed_traits(design, binary):
            fit = trait.fit(covariance)
            nulls.append(MixedNull.from_exact_fit(fit))
            taus.append(fit.tau)
            del fit  # its factor is as large as the matrix
    return MixedNullFits({NO_LOCO_GROUP: nulls}, taus, covariance.scale)


def _set_blas_threads(
    covariance: DenseCovariance | FamilyCovariance,
) -> AbstractContextManager[Any]:
    return use_all_blas_threads(
        len(covariance.values) if isinstance(covariance.values, np.ndarray) else 0
    )
