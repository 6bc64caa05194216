"""Each family's reasoning and tool-call markers, and which of them a template uses."""
