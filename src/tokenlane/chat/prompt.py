"""Stored pickles name this module. The class itself is in `prompt.py`."""

from tokenlane.prompt import Prompt

__all__ = ["Prompt"]
