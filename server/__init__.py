"""The HTTP server, and the lightweight client that the terminal commands use to reach it."""
