"""The hook graph: an immutable list of edges."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from . import storage
from .diagram import diagram
from .edges import Edge
from .engine.calls.description import describe
from .engine.state.state import State
from .errors import BridgelensError
from .links.mark import require_seats

if TYPE_CHECKING:
    from pandas import DataFrame


class _Context(Protocol):
    """A `bl.Context`, which is built on graphs and so cannot be imported here."""

    _state: State


@dataclass(frozen=True, init=False, repr=False)
class Graph:
    """Edges that act at one site apply in the order given. `+` joins graphs, or adds an edge.

    Args:
        edges: Such as `bl.Splice` and `bl.Steer`.

    Example:
        >>> graph = bl.Graph(bl.Splice("B", "A")) + bl.Record("A", site)
        >>> [type(edge).__name__ for edge in graph]
        ['Splice', 'Record']
    """

    edges: tuple[Edge, ...]

    def __init__(self, *edges: Edge) -> None:
        for edge in edges:
            if not isinstance(edge, Edge):
                raise BridgelensError(
                    f"A graph is made of edges such as bl.Splice, not {edge!r:.80}. Unpack a list "
                    "with bl.Graph(*edges), and join graphs with +."
                )
        require_seats(edges)
        object.__setattr__(self, "edges", edges)

    def __add__(self, other: Graph | Edge) -> Graph:
        return Graph(*self, *(other if isinstance(other, Graph) else [other]))

    def __iter__(self) -> Iterator[Edge]:
        return iter(self.edges)

    def __len__(self) -> int:
        return len(self.edges)

    def __repr__(self) -> str:
        return f"Graph({', '.join(map(repr, self))})"

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one safetensors file. Functions are refused, as they are code and not data.

        Args:
            path: The file, which is replaced if it exists.

        Example:
            >>> bl.Graph(bl.Splice("B", "A", weight=2.0)).save("link.safetensors")
            >>> [edge.weight for edge in bl.Graph.load("link.safetensors")]
            [2.0]
        """
        storage.save(self.edges, Path(path))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Graph:
        """Reads a graph that `save` wrote.

        Args:
            path: The file.
        """
        return cls(*storage.load(Path(path)))

    def describe(self, ctx: _Context) -> DataFrame:
        """The tokens that each edge reads and writes in `ctx`, a line for each edge and row.

        Args:
            ctx: A `bl.Context` whose agents have been fed.

        Returns:
            A table with the columns `edge`, `row`, `reads` and `writes`.

        Example:
            >>> bl.Graph(bl.Mask("A", bl.Span("Tuesday"))).describe(fed)["writes"].tolist()
            ["A: 2 ' Tuesday'"]
        """
        if not hasattr(ctx, "_state"):
            raise BridgelensError("describe takes a Context whose agents have been fed.")
        return describe(ctx._state, self.edges)

    def diagram(self) -> str:
        """The agents and edges as an SVG image. Notebooks show it for the graph."""
        return diagram(self.edges)

    _repr_svg_ = diagram
