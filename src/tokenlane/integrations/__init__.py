"""Adapters for other libraries. Each gives its host's ids, and patches nothing globally."""
