"""A graph as SVG, drawn like a sequence diagram: a line for each agent, an arrow for each edge."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from textwrap import shorten

from .edges import Edge

_COLUMN, _ROW, _MARGIN, _CHARACTER = 110, 30, 60, 7.3
_INK, _FAINT, _LINK, _EDIT = "#1f2933", "#9aa5b1", "#0072b2", "#d55e00"
_PAINT = {"link": (_LINK, _LINK), "edit": (_EDIT, _EDIT), "record": (_INK, "white")}


def diagram(edges: Sequence[Edge]) -> str:
    names = (name for edge in edges for name in (edge._source, edge._target))
    x = {name: _MARGIN + _COLUMN * n for n, name in enumerate(dict.fromkeys(filter(None, names)))}
    labels = [shorten(repr(edge), 110, placeholder=" ...") for edge in edges]
    left = max(x.values(), default=0) + 36
    width = round(left + _CHARACTER * max(map(len, labels), default=12) + 12)
    height = 52 + _ROW * len(edges)

    parts = [] if edges else [_text(12, 30, "no edges", _FAINT)]
    for name, at in x.items():
        parts.append(f'<path d="M{at} 30V{height - 8}" stroke="{_FAINT}" stroke-dasharray="3 3"/>')
        shown = name if len(name) < 14 else f"{name[:12]}…"
        parts.append(_text(at, 22, shown, _INK, 'text-anchor="middle" font-weight="bold"'))
    for number, (edge, label) in enumerate(zip(edges, labels, strict=True)):
        y, end = 54 + _ROW * number, x[edge._target]
        start = x[edge._source or edge._target]
        colour, fill = _PAINT.get(edge._role, (_FAINT, _FAINT))
        parts.append(f'<circle cx="{start}" cy="{y}" r="4" fill="{fill}" stroke="{colour}"/>')
        if start != end:
            back = 9 if start > end else -9
            arrow = f"M{start} {y}H{end}l{back} -4v8l{-back} -4"
            parts.append(
                f'<path d="{arrow}" fill="{colour}" stroke="{colour}" stroke-width="1.5"/>'
            )
        parts.append(_text(left, y + 4, label, colour))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" role="img">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, colour: str, style: str = "") -> str:
    printable = "".join(c if c.isprintable() else "?" for c in text)
    return f'<text x="{x}" y="{y}" fill="{colour}" {style}>{escape(printable)}</text>'
