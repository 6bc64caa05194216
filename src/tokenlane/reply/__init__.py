"""Sampled ids to text, stops, reasoning and tool calls. A stream belongs to one request."""
