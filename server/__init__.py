"""The HTTP server, and the light client that the terminal commands use."""
