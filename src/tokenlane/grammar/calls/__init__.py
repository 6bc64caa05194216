"""Grammars for tool calls in a model's own format, derived from the `ReplyFormat` that reads them.

`replies.py` makes a `tree.py` from a format and some tools, with the help of `arguments.py` and
`values.py`. The three `to_` files each write that tree for one grammar library. Where that cannot
be done, `json_list.py` has a schema for calls.
"""
