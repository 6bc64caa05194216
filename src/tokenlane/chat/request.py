"""Stored pickles name this module. The class itself is in `conversation.py`."""

from tokenlane.chat.conversation import Conversation as Request

__all__ = ["Request"]
