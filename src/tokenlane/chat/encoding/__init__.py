"""A template's text to ids: a caller's control tokens stay text, and known text is cached."""
