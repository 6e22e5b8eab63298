"""MCP tools for `omlx run` and `omlx serve`. Only `client` imports the SDK, and it is loaded only with a config."""
