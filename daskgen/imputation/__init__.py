"""Imputation of missing calls and untyped variants."""
