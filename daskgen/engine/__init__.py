"""The genotype matrix, and the task graphs that run on it."""
