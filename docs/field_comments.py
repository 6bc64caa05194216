"""Lets the API reference show the comment above a field as that field's description."""

from itertools import takewhile

import griffe


class FieldComments(griffe.Extension):
    def on_attribute_instance(self, *, attr, **_):
        lines_above = attr.lines_collection[attr.filepath][: attr.lineno - 1]
        nearest_first = map(str.strip, reversed(lines_above))
        comment = list(takewhile(lambda line: line.startswith("# "), nearest_first))
        if comment and attr.docstring is None:
            attr.docstring = griffe.Docstring(" ".join(line[2:] for line in reversed(comment)))
