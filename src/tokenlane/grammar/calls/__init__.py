"""Grammars for tool calls in a model's own format, derived from the `ReplyFormat` that reads them.

`replies.py` makes a tree of `parts.py` from a format and some tools, with the help of
`arguments.py` and `values.py`. `lark.py`, `gbnf.py` and `structural_tag.py` each write that tree
for one grammar library.
"""
