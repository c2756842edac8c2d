"""Numerical statistics, independent of genotype formats."""
