"""Models, servers and other fixtures that several test files share."""
