"""The end-to-end study pipeline, from input files to an HTML report."""
