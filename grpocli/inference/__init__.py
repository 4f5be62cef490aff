"""The samplers: vLLM, and one in plain torch."""
