"""Kinship and genomic relationships between samples."""
