"""Krylov methods and dense eigensolvers."""
