"""Readers that turn each way of writing arguments into fragments of JSON, as it arrives.

A reader is a plain value, so a stream can be saved in the middle of an argument.
"""
