"""Kept for stored pickles. The code for images is in `chat/media/`."""
