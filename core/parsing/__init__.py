"""Turns sampled tokens into reasoning, text and tool calls, and constrains them with grammars. Imports no MLX.

Start at `output_parser`. Its text passes through `scanner`, then `tool_calls`, then `arguments` or `tags`. All of
those, and `grammar`, are driven by the tables in `tool_formats`.
"""
