"""What is particular to model servers, such as vLLM and aiter."""
