"""Where collected activations lie: in memory, in a temporary file, or in a folder that lasts."""

from __future__ import annotations

import io
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from bridgelens.utils.writing import UNFINISHED, cannot_write, write_whole

from .inputs import DataError

FORMAT = 1
DTYPES = ("float32", "float16", "bfloat16")
_EXAMPLES, _LAYOUT, _NUMBERS = "examples.json", "layout.json", "activations.bin"


@dataclass(frozen=True)
class Inputs:
    """What the model read, and the examples in it."""

    texts: list[str]
    ids: list[list[int]]
    examples: list[tuple[int, int, str]]
    """For each example, its input, the position of its last token, and its text."""
    read: list[Sequence[int]]
    """For each example, the positions whose activations it is made of."""
    pool: str


@dataclass
class Layout:
    """The file holds one matrix `[rows, width]` for each site, one after another."""

    job: str
    """A hash of all that the activations depend on."""
    dtype: str
    rows: int
    inputs: int
    done: int = 0
    """How many of the inputs are stored, counted from the longest."""
    widths: dict[str, int] = field(default_factory=dict)
    format: int = FORMAT


def read_inputs(folder: Path) -> Inputs:
    try:
        return Inputs(**json.loads((folder / _EXAMPLES).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise DataError(f"{folder / _EXAMPLES} is damaged. Collect into a new folder.") from None


def _difference(old: Layout, new: Layout, before: Inputs, now: Inputs) -> str:
    """How an earlier collection differs from this one."""
    if before.texts != now.texts:
        return "from other inputs, or from these in another order"
    if before.ids != now.ids:
        return "with another tokenizer, chat template or value of `literal`"
    if before.pool != now.pool:
        return f"with pool={before.pool!r}"
    if before.read != list(map(list, now.read)):
        return "with another value of `at`"
    if old.dtype != new.dtype:
        return f"with dtype={old.dtype!r}"
    first, *others = old.widths
    sites = f"{first} and {len(others)} more" if others else first
    return f"from another model, or with another value of `sites` (it has {sites})"


class Store:
    """It is written through the file, so that a full disk is an error, and read through a map."""

    def __init__(self, layout: Layout, folder: Path | None = None, max_bytes: float = 0) -> None:
        self.layout, self._folder, self._max_bytes = layout, folder, max_bytes
        self._dtype: torch.dtype = getattr(torch, layout.dtype)
        self._file: IO[bytes] | None = None

    @classmethod
    def open(cls, folder: Path) -> Store:
        try:
            stored = json.loads((folder / _LAYOUT).read_bytes())
            if stored["format"] != FORMAT:
                raise DataError(f"{folder} has format {stored['format']!r}. Upgrade bridgelens.")
            store = cls(Layout(**stored), folder)
            size = sum(store._sizes().values())
            if store.layout.dtype in DTYPES and size <= (folder / _NUMBERS).stat().st_size:
                return store
        except (OSError, json.JSONDecodeError, LookupError, TypeError, AttributeError):
            pass
        raise DataError(
            f"{folder} is damaged, or holds other files than collected activations. Give a folder "
            "that probes.collect wrote, or to collect again a new one."
        )

    @classmethod
    def resume(cls, folder: Path, layout: Layout, inputs: Inputs) -> Store:
        """Goes on with the same job in a folder, or begins it there."""
        names = {path.name for path in folder.glob("*") if not path.match(UNFINISHED)}
        if names - {_EXAMPLES, _NUMBERS} or names == {_NUMBERS}:
            if (store := cls.open(folder)).layout.job == layout.job:
                return store
            how = _difference(store.layout, layout, read_inputs(folder), inputs)
            raise DataError(
                f"{folder} holds activations that were collected {how}. Make the same call as "
                "before to use them, or give `out` a new folder."
            )
        content = json.dumps(vars(inputs)).encode()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if names and (folder / _EXAMPLES).read_bytes() != content:
                return cls.open(folder)
        except OSError as error:
            raise cannot_write(folder, error) from None
        write_whole(folder / _EXAMPLES, content)
        return cls(layout, folder)

    def write(self, blocks: Mapping[str, Tensor], runs: Iterable[tuple[int, int]]) -> None:
        """Stores one batch. `runs` has the first row and the number of rows of each input."""
        self.layout.widths = {site: block.shape[1] for site, block in blocks.items()}
        firsts, counts = zip(*runs, strict=True)
        try:
            file = self._open_file()
            for site, block in blocks.items():
                if (stored := block.to("cpu", self._dtype)).isinf().sum() > block.isinf().sum():
                    raise DataError(f"{site} overflows {self.layout.dtype}. Use dtype='bfloat16'.")
                start = self._start(site)
                for first, part in zip(firsts, stored.contiguous().split(counts), strict=True):
                    file.seek(start + first * part[0].nbytes)
                    file.write(part.view(torch.uint8).numpy().data)
            file.flush()
            self.layout.done += len(counts)
            if self._folder:
                os.fsync(file.fileno())
                write_whole(self._folder / _LAYOUT, json.dumps(asdict(self.layout)).encode())
        except OSError as error:
            if self._folder:
                raise cannot_write(self._folder, error) from None
            raise DataError(
                f"Cannot write activations to the temporary folder ({error}). Set TMPDIR to a "
                "folder with more room, or collect fewer sites."
            ) from None

    def matrix(self, site: str) -> Float[Tensor, "rows width"]:
        """A site's activations, which are read from the disk only as they are used."""
        start, size = self._start(site), self._sizes()[site]
        if isinstance(self._file, io.BytesIO):
            data = np.frombuffer(self._file.getbuffer(), np.uint8, size, start)
        else:
            source: Any = self._folder / _NUMBERS if self._folder else self._file
            data = np.memmap(source, np.uint8, "c", start, size)
        return torch.from_numpy(data).view(self._dtype).view(self.layout.rows, -1)

    def _sizes(self) -> dict[str, int]:
        column = self.layout.rows * self._dtype.itemsize
        return {site: width * column for site, width in self.layout.widths.items()}

    def _start(self, site: str) -> int:
        sizes = self._sizes()
        return sum(map(sizes.__getitem__, itertools.takewhile(site.__ne__, sizes)))

    def _open_file(self) -> IO[bytes]:
        if self._file is None:
            size = sum(self._sizes().values())
            if size <= self._max_bytes and not self._folder:
                self._file = io.BytesIO(bytes(size))
                return self._file
            if self._folder:
                self._file = (self._folder / _NUMBERS).open("r+b" if self.layout.done else "w+b")
            else:  # It has no name, so it goes with the process however that ends.
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(size)
        return self._file
