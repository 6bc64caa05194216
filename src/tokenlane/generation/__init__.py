"""One request, one plan, and the events of its replies. Nothing here knows a protocol."""
