"""Stored pickles name this module. The class itself is in `prompt.py`."""

from tokenlane.prompt import Media

__all__ = ["Media"]
