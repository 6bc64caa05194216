"""Running a chat template as transformers does, within bounds. Templates are untrusted code."""
