"""Mixed models: null fits under a relationship matrix, and their association tests."""
