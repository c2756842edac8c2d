"""Variance component estimation by restricted maximum likelihood (REML)."""
