from .base import FamilyOptions as FamilyOptions
from .base import NullModel as NullModel
from .base import VariantBatch as VariantBatch
from .base import VariantStatus as VariantStatus
from .dispatch import build_null_models as build_null_models
from .dispatch import fit_traits as fit_traits
from .registry import FAMILIES as FAMILIES
from .registry import LINKS as LINKS
