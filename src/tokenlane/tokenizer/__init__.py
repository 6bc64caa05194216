"""Text to ids and back. Nothing here changes after it is built, so threads share all of it."""
