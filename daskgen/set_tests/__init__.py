"""Association tests and penalized selection of variant sets."""
