"""Type aliases for NumPy arrays and xarray variables."""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    import xarray as xr

type Array = NDArray[Any]
type AnyVariable = xr.Variable[Any, Any, Any]
