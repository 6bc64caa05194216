"""Whole tasks for people: bulk encoding, the inspection of a model, and the doctor."""
