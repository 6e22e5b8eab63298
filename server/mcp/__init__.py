"""Tools from MCP servers, for `omlx run` and `omlx serve`. The SDK is imported only when there is a config."""
