"""Variant-trait association tests."""
