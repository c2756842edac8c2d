"""Read the variants that a conditional analysis adds as covariates."""

from collections.abc import Iterable, Sequence

import numpy as np
import xarray as xr

from daskgen.dataset.genotypes import make_subset_source
from daskgen.dataset.select import build_mask, build_variant_table, format_variant_keys
from daskgen.engine.blocks import unpack_block
from daskgen.engine.coding import GENETIC_MODELS
from daskgen.engine.tasks import compute_tasks, create_task
from daskgen.errors import DaskgenError, format_examples
from daskgen.models.phenotypes import SampleVariable
from daskgen.typing import Array

MAX_CONDITIONS = 200


def read_conditions(
    ds: xr.Dataset, names: Sequence[str], field: str, model: str, purpose: str = "condition on"
) -> list[SampleVariable]:
    """Return the variants in `names`, coded under `model`, with NaN for missing calls."""
    if invalid := [name for name in names if not isinstance(name, str)]:
        raise DaskgenError(
            "condition takes variant IDs or CONTIG:POSITION:REF:ALT as strings; got "
            f"{invalid[0]!r}."
        )
    mask = build_mask(ds, "variants", list(names), must_match=False)
    if mask.sum() > MAX_CONDITIONS:
        raise DaskgenError(f"condition takes up to {MAX_CONDITIONS} variants; got {mask.sum():,}.")
    variant_names = []
    if mask.any():
        table = build_variant_table(ds, mask)
        variant_names = [*table["id"], *format_variant_keys(table)]
    if ambiguous_names := [name for name in names if variant_names.count(name) != 1]:
        raise DaskgenError(
            f"To {purpose} {format_examples(ambiguous_names)}, it must name exactly one of the "
            "variants being tested. Use an ID or CONTIG:POSITION:REF:ALT, and include the variant "
            "in any selection."
        )
    source = make_subset_source(ds, mask, field)
    blocks = source.read_range(range(source.n_variants))
    (rows,) = compute_tasks(
        [create_task(_decode_genotypes, blocks, model=model, n_samples=source.n_samples)]
    )
    labels = {variant_names.index(name) % len(rows): name for name in names}
    return [SampleVariable(name, rows[row]) for row, name in sorted(labels.items())]


def _decode_genotypes(blocks: Iterable[Array], model: str, n_samples: int) -> Array:
    values = [*GENETIC_MODELS[model], np.nan]
    return np.vstack(
        [unpack_block(block, np.tile(values, (len(block), 1)), n_samples) for block in blocks]
    )
