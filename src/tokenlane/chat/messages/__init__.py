"""A caller's messages and tools, as the conversation that one template reads."""
