"""The conversations of `omlx run`, both interactive and one-shot."""
