"""Pedigrees: kinship, checks against genotypes, linkage, risks and gene dropping."""

import lazy_loader

# The public names are declared in __init__.pyi and imported lazily.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
