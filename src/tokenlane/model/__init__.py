"""A model's files to a `ModelInfo` and one tokenizer `Pipeline`. Weights are never read."""
