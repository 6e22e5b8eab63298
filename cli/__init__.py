"""The `omlx` command: one file per command or group."""
