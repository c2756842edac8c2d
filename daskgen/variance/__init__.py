"""Variance-component analyses: heritability, genetic correlation and Mendelian randomization."""
