"""Find, download, describe and load models."""
