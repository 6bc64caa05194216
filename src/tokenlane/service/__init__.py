"""Whole jobs, joined from the floors below. Nothing here knows about HTTP."""
