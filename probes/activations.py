"""A data set of activations, with the examples that they belong to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from .inputs import DataError, MissingKey
from .sequences import Sequences
from .store import Inputs, Store, read_inputs
from .tasks import within_parts
from .texts import text_groups

FEWEST_GROUPS = 10


class Activations(Mapping[str, Any]):
    """What `collect` returns: for each site, a float32 array with one row for each example.

    Each look-up builds a new array. With `pool="none"`, it gives `Sequences` instead.

    Args:
        store: Where the numbers lie.
        inputs: What the model read.
        device: Where attention and rolling probes train.

    Attributes:
        examples: Describes the rows: the `input` that each came from, the `position` of its last
            token, and its `text`.

    Example:
        >>> _ = probes.collect(model, ["I saw a dog", "I saw a chair"], site, out="kept")
        >>> probes.Activations.load("kept").examples["position"].tolist()
        [3, 3]
    """

    def __init__(self, store: Store, inputs: Inputs, device: Any) -> None:
        self.examples = pd.DataFrame(inputs.examples, columns=["input", "position", "text"])
        self._store, self._inputs, self._device = store, inputs, device

    @classmethod
    def load(cls, folder: str | Path, *, device: Any = None) -> Activations:
        """Opens a folder that `collect` wrote. The activations stay on disk until they are used.

        Args:
            folder: What `collect` was given as `out`.
            device: Where attention and rolling probes train. By default, PyTorch's accelerator.
        """
        if not (folder := Path(folder).expanduser()).is_dir():
            raise DataError(f"There is no folder {folder}. Give what collect was given as `out`.")
        layout = (store := Store.open(folder)).layout
        if layout.done != layout.inputs:
            raise DataError(f"{folder} is unfinished. Call probes.collect again to resume it.")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return cls(store, read_inputs(folder), device or accelerator or "cpu")

    @cached_property
    def groups(self) -> Any:
        """Each example's group: its input, with those that differ from it only in case, spacing
        or punctuation."""
        return text_groups(self._texts)

    def _grouping(self, groups: Any, split: Any) -> Any:
        """The user's groups, or else these.

        Too few texts cannot be split whole. Their tokens or words are then split, but those at the
        same place in copies of a text stay together, since their activations are the same.
        """
        if groups is not None:
            return groups
        if len(np.unique(self.groups)) >= FEWEST_GROUPS:
            return within_parts(self.groups, split)
        places = self.examples.groupby("input").cumcount().to_numpy()
        return within_parts(self.groups * len(places) + places, split)

    @cached_property
    def _texts(self) -> list[str]:
        """Each example's whole input."""
        return [self._inputs.texts[i] for i in self.examples["input"]]

    def __getitem__(self, site: str) -> Any:
        if site not in self:
            raise MissingKey(f"{site!r} was not collected. The sites are {', '.join(self)}.")
        matrix = self._store.matrix(site)
        if self._inputs.pool != "none":
            return matrix.to(torch.float32, copy=True).numpy()
        lengths = np.array(list(map(len, self._inputs.read)))
        return Sequences(matrix, lengths.cumsum() - lengths, lengths, self._device, site)

    def __contains__(self, site: object) -> bool:
        return site in self._store.layout.widths

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.layout.widths)

    def __len__(self) -> int:
        return len(self._store.layout.widths)

    def __repr__(self) -> str:
        return f"<Activations of {len(self.examples)} examples at {len(self)} sites>"
