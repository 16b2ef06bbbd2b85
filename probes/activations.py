"""A data set of activations, held in memory up to a budget and on disk past it."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import IO, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from bridgelens import BridgelensError

from .tasks import within_parts
from .texts import text_groups

Block = Float[np.ndarray, "example width"]
FEWEST_GROUPS = 10


class Store:
    """Blocks of activations by site, in the order in which they came."""

    def __init__(self, max_bytes: float) -> None:
        self.blocks: dict[str, list[Block | int]] = {}
        """Each block, or where it starts in the file."""
        self._room = max_bytes
        self._file: IO[bytes] | None = None
        self._reading = Lock()

    def add(self, site: str, block: Block) -> None:
        self._room -= block.nbytes
        self.blocks.setdefault(site, []).append(block if self._room >= 0 else self._spill(block))

    def read(self, site: str) -> Iterator[Block]:
        for block in self.blocks[site]:
            if isinstance(block, int):
                assert self._file is not None
                with self._reading:
                    self._file.seek(block)
                    block = np.load(self._file)
            yield block

    def _spill(self, block: Block) -> int:
        try:
            if self._file is None:
                # The file has no name, so it goes with the process however that ends.
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            np.save(self._file, block)
        except OSError as error:
            raise BridgelensError(
                f"Cannot spill activations to the temporary folder ({error}). Set TMPDIR to a "
                "folder with more room, or collect fewer sites."
            ) from None
        return start


@dataclass(frozen=True)
class Inputs:
    """What the model read."""

    texts: list[str]
    ids: list[list[int]]
    read: list[list[int]]
    """For each example, the positions whose activations it is made of."""


class Activations(Mapping[str, Block]):
    """What `collect` returns: for each site, a float32 array with one row for each example.

    Each look-up builds a new array.

    Args:
        store: The activations, in the order in which they were recorded.
        examples: Describes the rows, and is kept as `.examples`: the `input` that each came
            from, the `position` of its last token, and its `text`.
        places: For each row of `store`, its row in `examples`.
        inputs: The texts and tokens that the model read.
    """

    def __init__(
        self, store: Store, examples: pd.DataFrame, places: np.ndarray, inputs: Inputs | None = None
    ) -> None:
        self.examples = examples
        self._store = store
        self._places = places
        self._inputs = inputs

    @cached_property
    def groups(self) -> Any:
        """Each example's group: its input, with those that differ from it only in case, spacing
        or punctuation."""
        return None if self._texts is None else text_groups(self._texts)

    def _grouping(self, groups: Any, split: Any) -> Any:
        """The user's groups, or else these.

        Too few texts cannot be split whole. Their tokens or words are then split, but those at the
        same place in copies of a text stay together, since their activations are the same.
        """
        if groups is not None or self.groups is None:
            return groups
        if len(np.unique(self.groups)) >= FEWEST_GROUPS:
            return within_parts(self.groups, split)
        places = self.examples.groupby("input").cumcount().to_numpy()
        return within_parts(self.groups * len(places) + places, split)

    @cached_property
    def _texts(self) -> list[str] | None:
        """Each example's whole input."""
        return [self._inputs.texts[i] for i in self.examples["input"]] if self._inputs else None

    def __getitem__(self, site: str) -> Block:
        if site not in self:
            raise _NoSuchSite(f"{site!r} was not collected. The sites are {', '.join(self)}.")
        values, start = None, 0
        for block in self._store.read(site):
            if values is None:
                values = np.empty((len(self._places), block.shape[1]), np.float32)
            values[self._places[start : start + len(block)]] = block
            start += len(block)
        assert values is not None
        return values

    def __contains__(self, site: object) -> bool:
        return site in self._store.blocks

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.blocks)

    def __len__(self) -> int:
        return len(self._store.blocks)

    def __repr__(self) -> str:
        return f"<Activations of {len(self._places)} examples at {len(self)} sites>"


class _NoSuchSite(BridgelensError, KeyError):
    """A mapping must raise KeyError."""
