"""Episodes: conversations whose prompts are built from the ids that the model has sampled.

A turn passes through the files in this order:

- `gist.py` reads what each message says, however the client wrote it.
- `episode.py` finds the recorded replies among those, and `resume.py` builds the prompt on them.
- `tape.py` takes the new reply down, `turn.py` records it, and `tree.py` keeps its ids.
- `sequences.py` writes the tree out for a trainer. `store.py` holds all the episodes of a server.
"""
