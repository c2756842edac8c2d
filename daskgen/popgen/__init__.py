"""Population structure and linkage disequilibrium."""
