"""The implementation of `omlx bench`."""
