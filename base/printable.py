"""Makes text from files and users safe to show, and counts of bytes easy to read.

In output, unprintable characters and those that the terminal lacks appear as Python escapes. Errors keep their line
breaks and tabs.
"""


def printable(text: str, keeping: str = "") -> str:
    r"""Escape each character that a terminal would obey or that XML forbids, except those in `keeping`.

    >>> print(printable("größe\x1b[2J\n"))
    größe\x1b[2J\n
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keeping else c.encode("unicode_escape").decode() for c in text)


def excerpt(text: str, around: int = 0) -> str:
    """Shorten a long text for a message, to the part `around` a position."""
    if len(text) <= 400:
        return text
    start, stop = max(around - 100, 0), around + 100
    return f"{'[...] ' * (start > 0)}{text[start:stop]}{' [...]' * (stop < len(text))}"


def in_units(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{nbytes:.0f} B"
