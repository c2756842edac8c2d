"""The null fit of each GLM family, and its test of a batch of variants."""

import lazy_loader

# Exports are lazy (see __init__.pyi), so CLI help reads the registry without importing NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
