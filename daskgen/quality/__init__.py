"""Variant and sample statistics, and quality control filters."""
