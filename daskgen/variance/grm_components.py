"""Resolve the `grm` argument to its samples, and to the GRMs of the analyzed samples."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskgen.dataset.labels import get_sample_ids
from daskgen.dataset.select import select
from daskgen.dataset.store import open_store
from daskgen.engine.resources import get_local_workers
from daskgen.errors import DaskgenError, format_examples
from daskgen.io.location import Location, StorageOptions
from daskgen.kinship.eigendecomposition import RelationshipMatrix
from daskgen.kinship.grm import grm
from daskgen.kinship.grm_input import GrmInput, UserGrm, is_genotypes, open_user_grm
from daskgen.typing import Array

type GrmInputs = GrmInput | Sequence[GrmInput] | Mapping[str, GrmInput]
RESIDUAL = "residual"
MAX_GRM_COMPONENTS = 50


@dataclass(frozen=True)
class GrmComponents:
    """The genetic components by name. Each is a user's matrix, or genotypes to build one from."""

    sources: dict[str, UserGrm | xr.Dataset]
    sample_id: Array  # samples present in every component
    rows: list[Array]  # those samples' rows in each component

    @classmethod
    def open(
        cls,
        grms: GrmInputs,
        reference_ids: pd.Index | None,
        options: StorageOptions,
        ids: Array | None = None,
    ) -> GrmComponents:
        """Open `grms` for the samples `ids`, which every component must contain.

        By default, use the samples common to all components, named as in `reference_ids`.
        """
        sources_by_name = _name_components(grms)
        titles = {
            name: f"GRM {name!r}" if len(sources_by_name) > 1 else "GRM" for name in sources_by_name
        }
        sources = {
            name: _open_source(source, titles[name], options)
            for name, source in sources_by_name.items()
        }
        user_grms = [
            _make_id_only_grm(source, titles[name]) if isinstance(source, xr.Dataset) else source
            for name, source in sources.items()
        ]
        if ids is not None:
            rows = [user_grm.find_rows(ids) for user_grm in user_grms]
            for user_grm, grm_rows in zip(user_grms, rows, strict=True):
                user_grm.check_samples(ids, grm_rows)
            return cls(sources, ids, rows)
        ids = user_grms[0].get_sample_ids(reference_ids)
        rows = [np.arange(len(ids)), *(user_grm.find_rows(ids) for user_grm in user_grms[1:])]
        is_shared = np.min(rows, axis=0) >= 0
        if not is_shared.any():
            raise DaskgenError(
                "No sample is in all of the GRMs. Compute them for the same samples."
            )
        return cls(sources, ids[is_shared], [grm_rows[is_shared] for grm_rows in rows])

    @property
    def names(self) -> list[str]:
        return [*self.sources, RESIDUAL]

    @property
    def genotypes(self) -> list[xr.Dataset]:
        """The components that are genotypes."""
        return [source for source in self.sources.values() if isinstance(source, xr.Dataset)]

    def take(self, sample_mask: Array, **grm_options: Any) -> list[RelationshipMatrix]:
        """Return each component's matrix for `sample_mask`. `grm_options` are passed to `grm`."""
        ids, matrices = self.sample_id[sample_mask], []
        for source, rows in zip(self.sources.values(), self.rows, strict=True):
            if isinstance(source, UserGrm):
                matrices.append(source.take(ids, rows[sample_mask]))
                continue
            description = f"Building and decomposing the GRM of {len(ids):,} samples"
            get_local_workers().reserve_client_memory(
                12 * len(ids) ** 2, description, 'use method="stochastic"'
            )
            indices = np.sort(rows[sample_mask])
            built_grm = open_user_grm(grm(select(source, samples=indices), **grm_options))
            matrices.append(built_grm.take(ids, indices.searchsorted(rows[sample_mask])))
        return matrices


def _name_components(grms: Any) -> dict[str, GrmInput]:
    if isinstance(grms, list | tuple):
        sources_by_name = {f"genetic{number}": source for number, source in enumerate(grms, 1)}
        sources_by_name = {"genetic": grms[0]} if len(grms) == 1 else sources_by_name
    elif isinstance(grms, Mapping) and not isinstance(grms, xr.Dataset):
        sources_by_name = {str(name): source for name, source in grms.items()}
    else:
        sources_by_name = {"genetic": grms}
    if not 1 <= len(sources_by_name) <= MAX_GRM_COMPONENTS or RESIDUAL in sources_by_name:
        raise DaskgenError(
            f"grm takes 1 to {MAX_GRM_COMPONENTS} matrices, none named {RESIDUAL!r}, which is "
            f"added automatically; got {len(sources_by_name)} ({format_examples(sources_by_name)})."
        )
    return sources_by_name


def _open_source(source: Any, title: str, options: StorageOptions) -> UserGrm | xr.Dataset:
    is_path = isinstance(source, str | os.PathLike)
    if is_path and (Location.from_path(source, options) / "call_genotype").exists():
        return open_store(source, storage_options=options)
    return source if is_genotypes(source) else open_user_grm(source, title, options)


def _make_id_only_grm(ds: xr.Dataset, title: str) -> UserGrm:
    return UserGrm(title, pd.DataFrame(index=get_sample_ids(ds)), np.asarray, False)
