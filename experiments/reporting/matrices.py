"""A report's matrix, laid out for a page or a terminal, and as files for a paper."""

from __future__ import annotations

import io
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bridgelens.designs import Cell

from ..utils.files import printable
from . import display, figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_COLOURS = {
    "good": ("#e2f4ec", "#11694a"),
    "bad": ("#fce9e4", "#a82b12"),
    "open": ("#fdf6e6", "#7a5400"),
    "none": ("#eceff2", "#5b6672"),
}
"""Each tone's background and ink, as on the page."""
_WIDTH, _LABELS, _LINE, _LETTER = 9.0, 1.25, 0.135, 0.054  # in inches
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "[": "{[}",
    "-": "-{}",
    "\N{MINUS SIGN}": "$-$",
    "\N{NO-BREAK SPACE}": "~",
}


@dataclass(frozen=True)
class Matrix:
    """Column heads, and each row's label and cells. A row with a single cell spans all columns."""

    heads: list[str]
    rows: list[tuple[str, list[Cell]]]

    @classmethod
    def of(cls, table: DataFrame) -> Matrix:
        """A last column that only the last row fills becomes that row, as I does in R/U/S/I."""
        heads = list(map(str, table.columns))
        rows = [
            (str(label), [x if isinstance(x, Cell) else Cell(display.text(x)) for x in cells])
            for label, cells in zip(table.index, table.to_numpy(), strict=True)
        ]
        *upper, (_, last) = rows or [("", [])]
        around = [*last[:-1], *(cell for _, cells in upper for cell in cells[-1:])]
        if not (upper and heads[1:]) or any(cell.text for cell in around):
            return cls(heads, rows)
        upper = [(label, cells[:-1]) for label, cells in upper]
        return cls(heads[:-1], [*upper, (heads[-1], last[-1:])])

    @property
    def tells_all(self) -> bool:
        """Whether each cell has a section of its own, so that a report's other parts can fold."""
        sections = [cell.section for _, cells in self.rows for cell in cells if cell.text]
        return all(sections) and len(set(sections)) == len(sections) > 1

    def grid(self) -> display.Grid:
        rows = [
            [display.Entry(label), *(display.Entry(c.text, c.detail, c.tone) for c in cells)]
            + [display.Entry("")] * (len(self.heads) - len(cells))
            for label, cells in self.rows
        ]
        return display.Grid([" ", *self.heads], rows, [False] * (len(self.heads) + 1))

    def files(self) -> dict[str, bytes]:
        """The matrix as SVG, PDF and LaTeX, by file name."""
        found = {"matrix.tex": printable(self._latex()).encode()}
        with figures.style():
            figure = self._figure()
            for kind, undated in {"svg": "Date", "pdf": "CreationDate"}.items():
                figure.savefig(content := io.BytesIO(), format=kind, metadata={undated: None})
                found[f"matrix.{kind}"] = content.getvalue()
        return found

    def _figure(self) -> Figure:
        from matplotlib.figure import Figure
        from matplotlib.patches import Rectangle

        def wrap(text: str, inches: float) -> list[str]:
            width = max(8, int((inches - 0.16) / _LETTER))
            return [
                part for line in printable(text).splitlines() for part in textwrap.wrap(line, width)
            ]

        figure, top, full = Figure(), 0.3, _WIDTH - _LABELS
        ax = figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[])
        for column, head in enumerate(self.heads):
            left = _LABELS + column * full / len(self.heads) + 0.08
            ax.text(left, 0.15, printable(head), va="center", size=8.5, weight="bold")
        for label, cells in self.rows:
            width = full / max(1, len(cells))
            details = [wrap(cell.detail, width) for cell in cells]
            height = 0.3 + _LINE * max(map(len, details), default=0)
            name = "\n".join(wrap(label, _LABELS * 0.85))
            ax.text(0.04, top + height / 2, name, va="center", size=8.5, weight="bold")
            for column, (cell, lines) in enumerate(zip(cells, details, strict=True)):
                left, (ground, ink) = _LABELS + column * width, _COLOURS[cell.tone]
                if cell.text:
                    ax.add_patch(Rectangle((left, top), width - 0.04, height - 0.04, fc=ground))
                for y, text, how in [
                    (0.06, printable(cell.text), {"size": 8.5, "weight": "bold", "color": ink}),
                    (0.22, "\n".join(lines), {"size": 7, "linespacing": 1.35}),
                ]:
                    ax.text(left + 0.08, top + y, text, how, va="top")  # type: ignore[arg-type]
            top += height
        figure.set_size_inches(_WIDTH, top)
        ax.set(xlim=(0, _WIDTH), ylim=(top, 0))
        return figure

    def _latex(self) -> str:
        """A `tabular` that needs the package booktabs alone."""

        def escape(text: str) -> str:
            return " ".join(text.translate(str.maketrans(_LATEX)).split())

        def entry(cell: Cell, columns: int) -> str:
            lines = "".join(
                rf"\par {{\scriptsize {escape(x)}\par}}" for x in cell.detail.splitlines()
            )
            body = rf"\raggedright\textbf{{{escape(cell.text)}}}{lines}"
            box = rf"\parbox[t]{{{0.76 * columns / len(self.heads):.3f}\linewidth}}{{{body}}}"
            return rf"\multicolumn{{{columns}}}{{l}}{{{box}}}" if columns > 1 else box

        rows = (
            [f"{{{escape(label)}}}", *(entry(c, len(self.heads) // len(cells)) for c in cells)]
            for label, cells in self.rows
        )
        return "\n".join(
            [
                r"% Needs \usepackage{booktabs}.",
                r"{\small\setlength{\tabcolsep}{3pt}",
                rf"\begin{{tabular}}{{@{{}}{'l' * (len(self.heads) + 1)}@{{}}}}",
                r"\toprule",
                " & ".join(["", *map(escape, self.heads)]) + r" \\ \midrule",
                " \\\\ \\addlinespace\n".join(map("\n  & ".join, rows)) + r" \\",
                r"\bottomrule",
                "\\end{tabular}}\n",
            ]
        )
