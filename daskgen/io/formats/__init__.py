"""Readers and writers of genotype and GRM file formats."""
