"""Whole commands of daskgen, timed against its peers: `python -m benchmarks --help`."""
