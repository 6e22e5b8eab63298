"""OpenAI's APIs, and the reranking and tokenizer routes that other local servers add to them."""
