"""What `omlx bench` is made of. `timer` stands alone, and suits any OpenAI-compatible server."""
