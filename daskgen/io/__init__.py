"""Genotype file formats, the VCF Zarr store and text tables."""
