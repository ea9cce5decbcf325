"""A run's settings: `schema` declares them, and `load` reads them from a file, a dict and overrides."""
