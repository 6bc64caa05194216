"""`Matcher`: where one reply stands in a grammar."""


class Matcher:
    """Get one from `GrammarCompiler.compile`."""
