"""Results that print as a table, in a terminal or a notebook."""

from __future__ import annotations

import html

from torch_tiers.errors import printable

Rows = list[tuple[str, str]]


class Tabular:
    """Gives `_rows`, which are pairs of a label and a text."""

    def _rows(self) -> Rows:
        raise NotImplementedError

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(label) for label, _ in rows)
        return printable("\n".join(f"{label:<{width}}  {text}".rstrip() for label, text in rows))

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = (cell("th", html.escape(a)) + cell("td", html.escape(b)) for a, b in self._rows())
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def listed(label: str, texts: list[str], most: int = 5) -> Rows:
    """A row for each of the first few texts, under one label."""
    shown = texts[:most] + [f"and {len(texts) - most} more"] * (len(texts) > most)
    return [(label if index == 0 else "", text) for index, text in enumerate(shown)]
