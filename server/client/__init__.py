"""Finds, starts and calls an engine. This package imports no web framework, so that commands start quickly."""
