"""Stored pickles name this module. The class itself is in `tools/inspection.py`."""

from tokenlane.tools.inspection import ModelReport

__all__ = ["ModelReport"]
