"""A `Prompt` to an inference engine, and ids back."""
