"""Bad words and grammars, as token masks."""
