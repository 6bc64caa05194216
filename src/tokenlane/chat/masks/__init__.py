"""Which message each id of a prompt belongs to, and which ids the model would have sampled.

Rendering each prefix of a conversation would be quadratic, and wrong wherever a template rewrites
history. So the template runs just once more, on tagged messages. `trace.py` finds where it put
each message's text. All the rest is the template's own frame, and in that `turns.py` finds where
each assistant turn begins and ends, by what `frames.py` has learnt from tiny conversations.
`example.py` goes from places in the text to ids.

`splitting.py` cuts a conversation into several examples where the template rewrites history, and
`sampled.py` writes a turn that the template cannot.
"""
