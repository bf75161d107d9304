"""A Hugging Face `config.json`: its layers, fused and sharded as vLLM serves them."""
