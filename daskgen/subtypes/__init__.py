"""Subphenotype discovery by PCA of log Bayes factors."""
