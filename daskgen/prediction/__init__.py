"""Multi-variant models: sparse regression and polygenic scores."""
