"""Embedding and reranking models. `encoder_text` tokenizes a request's texts, and `encoder` runs them."""
