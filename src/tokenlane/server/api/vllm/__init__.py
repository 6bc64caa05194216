"""vLLM's routes for ids: tokenize, render and derender."""
