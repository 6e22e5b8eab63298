"""Conversations to tokens, and tokens to reasoning, answers and tool calls. No MLX."""
