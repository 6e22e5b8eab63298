"""The subcommands of `omlx`, with one module for each group of related commands."""
