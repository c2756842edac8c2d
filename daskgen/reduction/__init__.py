"""Dimension reduction with a lower bound on the information retained."""
