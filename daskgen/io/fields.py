"""INFO and FORMAT fields in their VCF Zarr representation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskgen.typing import Array

MISSING_FLOAT, FILL_FLOAT = 0x7F800001, 0x7F800002  # the NaNs that VCF Zarr reserves
LIST_DIMS = {"A": "alt_alleles", "R": "alleles", "G": "genotypes"}
_DTYPES = {"Integer": np.int32, "Float": np.float32, "Flag": bool}
_MISSING_AND_FILL: dict[str, Array] = {
    "i": np.array([-1, -2], np.int32),
    "f": np.array([MISSING_FLOAT, FILL_FLOAT], np.int32).view(np.float32),
    "b": np.array([False, False]),
    "O": np.array([".", ""], object),
}


@dataclass(frozen=True)
class VcfField:
    """An INFO or FORMAT declaration of a VCF header."""

    category: str  # INFO or FORMAT
    key: str
    number: str
    type: str
    description: str = ""

    def __str__(self) -> str:
        return f"{self.category}/{self.key}"

    @property
    def per_call(self) -> bool:
        return self.category == "FORMAT"

    @property
    def array_name(self) -> str:
        return f"{'call' if self.per_call else 'variant'}_{self.key}"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_DTYPES.get(self.type, object))

    @property
    def list_dim(self) -> str | None:
        """The name of the last dimension if the field holds lists, else None."""
        if self.number == "1" or self.type == "Flag":
            return None
        return LIST_DIMS.get(self.number, f"{self.category}_{self.key}_dim")


def get_missing_and_fill(dtype: np.dtype[Any]) -> tuple[Array, Array]:
    sentinels = _MISSING_AND_FILL[dtype.kind]
    return sentinels[:1], sentinels[1:]


def concatenate_padded(parts: Sequence[Array], width: int = 1) -> Array:
    """Concatenate `parts`, padding the last axis to `width` or to the widest part."""
    first_part, width = parts[0], max(width, *(part.shape[-1] for part in parts))
    result = np.empty((sum(map(len, parts)), *first_part.shape[1:-1], width), first_part.dtype)
    start, fill = 0, get_missing_and_fill(first_part.dtype)[1]
    for part in parts:
        rows = result[start : (start := start + len(part))]
        rows[..., : part.shape[-1]], rows[..., part.shape[-1] :] = part, fill
    return result


def join_alt_alleles(alleles: Array) -> Array:
    """Return each variant's ALT alleles as a comma-separated string."""
    alts = (
        alleles[:, 1].astype(object) if alleles.shape[1] > 1 else np.full(len(alleles), "", object)
    )
    for row in np.flatnonzero((alleles[:, 2:] != "").any(axis=1)):
        alts[row] = ",".join(filter(None, alleles[row, 1:]))
    return alts
