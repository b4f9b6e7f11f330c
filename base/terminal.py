"""Defines the console through which tables, pictures and progress reach the user."""

from typing import Any

from rich.console import Console
from rich.text import Text

from meshwright.base.printable import printable


class Terminal(Console):
    """Shows every string as it is, in a table's cells too: none is taken for markup, an emoji code or an escape."""

    def render_str(self, text: str, **options: Any) -> Text:
        options.update(markup=False, emoji=False, highlight=False)
        return super().render_str(printable(text), **options)
