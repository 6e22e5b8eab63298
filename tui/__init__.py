"""`omlx top`, the terminal dashboard."""
