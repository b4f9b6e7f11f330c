"""Text from files and users, made safe to show."""


def printable(text: str, keeping: str = "") -> str:
    r"""`text` with an escape for each character that a terminal would obey or XML forbids, except those to keep.

    >>> print(printable("größe\x1b[2J\n"))
    größe\x1b[2J\n
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keeping else c.encode("unicode_escape").decode() for c in text)


def excerpt(text: str, around: int = 0) -> str:
    """`text`, or of a long one the part `around` a position, for a message."""
    if len(text) <= 400:
        return text
    start, stop = max(around - 100, 0), around + 100
    return f"{'[...] ' * (start > 0)}{text[start:stop]}{' [...]' * (stop < len(text))}"
