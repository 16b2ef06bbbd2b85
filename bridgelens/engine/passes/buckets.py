"""Sorts a lane's rows into bands of like length, so that no row is padded far past its own."""

from __future__ import annotations

import numpy as np

from ..state.memory import PerRow, Rows
from .agent_batch import AgentBatch
from .view import Linker

_GAP, _SAVED, _MANY = 32, 512, 4096
"""A band costs operations of its own, in all later passes too. So it must spare many cells, or some
that also outnumber the real ones twice."""


def length_buckets(batch: AgentBatch) -> list[Rows]:
    """The rows of a band are alike in their new tokens, and in the segments that they read.

    A band with no new token is left out.
    """
    state, widths = batch.state, batch.valid.sum(axis=1)
    read = [batch.name, *(bound.source for bound in state.acting(Linker, batch.name))]
    traits = [
        segment.has
        for name in read
        if name in state.agents
        for segment in state.agents[name].segments
        if segment.stored is not None
    ]
    groups = [batch.rows]
    if traits:
        kinds = np.unique(traits, axis=1, return_inverse=True)[1].ravel()
        groups = [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]
    return [bucket for rows in groups for bucket in _by_width(rows, widths) if widths[bucket].any()]


def _by_width(rows: Rows, widths: PerRow) -> list[Rows]:
    top = widths[rows].max()
    is_short = widths[rows] <= min(2 * top // 3, top - _GAP)
    spared = (top - widths[rows[is_short]]).sum()
    if spared < min(_MANY, max(_SAVED, 2 * widths[rows].sum())):
        return [rows]
    return [rows[~is_short], *_by_width(rows[is_short], widths)]
