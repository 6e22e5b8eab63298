"""Turns a conversation into prompt tokens through the model's chat template. Imports no MLX.

Start at `chat_model`. A request passes through `rewrite`, then `prompt_builder`, which calls `normalise`,
`chat_template` and `prompt_tokenizer` in turn. `tokenizer` and `detect` run once for each model.
"""
