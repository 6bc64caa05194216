"""Images in a prompt: their sizes, and the placeholder ids that a model gives them."""
