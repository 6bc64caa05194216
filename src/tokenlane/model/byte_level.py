"""How byte-level BPE spells bytes: one printable letter for each."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# The unprintable bytes get the letters from U+0100 on.
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FROM_LATIN_1 = {byte: letter for letter, byte in _TO_LATIN_1.items()}
# Each byte's letter.
ALPHABET = "".join(chr(_FROM_LATIN_1.get(byte, byte)) for byte in range(256))


def bytes_of(spelling: str) -> bytes:
    """A spelling with other letters than the alphabet's stands for itself."""
    try:
        return spelling.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return spelling.encode()
