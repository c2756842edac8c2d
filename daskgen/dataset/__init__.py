"""Create, open, subset and label genotype Datasets."""
