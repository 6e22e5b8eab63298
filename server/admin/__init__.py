"""Management and monitoring routes."""
