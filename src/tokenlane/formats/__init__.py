"""Each family's reasoning and tool-call markers, and which of them a template uses."""

from tokenlane.formats.find import detect, detect_format, resolve_format
from tokenlane.formats.format import ReplyFormat

__all__ = ["ReplyFormat", "detect", "detect_format", "resolve_format"]
