"""Erasing a concept by LEACE (Belrose et al., NeurIPS 2023), and what the model then does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

import bridgelens as bl

from . import scores
from .activations import Activations
from .collection import AGENT, batches
from .inputs import DataError, TaskName, as_features, as_targets
from .store import Inputs
from .tasks import generator
from .training import Task

EFFECTS = ("divergence", "changed", "loss", "moved")
_BATCH_TOKENS, _TOGETHER = 512, 8


class NothingToErase(DataError):
    """The activations do not vary with the labels."""


@dataclass(frozen=True, eq=False)
class Erasure:
    """What erasing a concept did to the next token after each test example.

    Attributes:
        edge: The eraser, as fitted on the training split.
        effects: Arrays `[eraser, test example]`, with the concept's eraser first and the random
            ones after it. "divergence" is the KL divergence of the new prediction from the old, in
            nats; "changed", whether the likeliest token is another; "loss", the rise in the loss
            on the token that follows in the input, or NaN at its end; and "moved", the squared
            size of the edit as a share of the activations' variance.
        groups: Each test example's group.
    """

    edge: bl.Erase
    effects: dict[str, Float[np.ndarray, "eraser test"]] = field(repr=False)
    groups: Int[np.ndarray, " test"] = field(repr=False)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """Each effect under "concept", "random" and "concept - random", with 95% intervals."""
        return scores.against_random(self.effects, self.groups)


def leace(
    target: str,
    site: str,
    x: Any,
    y: Any,
    *,
    task: TaskName = "classification",
    positions: Any = None,
) -> bl.Erase:
    """The smallest edit after which no linear probe can read `y` from `x`, as an edge.

    Args:
        target: The agent to erase in.
        site: Where `x` was recorded.
        x: Activations `[example, width]`.
        y: Each example's label.
        task: "classification", or "regression" to erase a number.
        positions: The tokens to act on. By default, all.

    Example:
        >>> erased = probes.leace("A", site, x, y).erased(torch.tensor(x))
        >>> bool((erased[y == 0].mean(0) - erased[y == 1].mean(0)).abs().max() < 1e-3)
        True
    """
    from concept_erasure import LeaceEraser

    x = as_features(x)
    y = as_targets(y, len(x), task, is_part=True)
    z = y[:, None] if task == "regression" else y[:, None] == np.unique(y)
    # The package's defaults leave rare classes in, and give up exactness to bound the variance.
    fitted = LeaceEraser.fit(
        torch.tensor(x, dtype=torch.float64),
        torch.tensor(z / z.std(axis=0)),
        svd_tol=1e-6,
        constrain_cov_trace=False,
    )
    kept = fitted.proj_right.any(dim=1)
    if not kept.any():
        raise NothingToErase(f"The activations at {site} do not vary with the labels at all.")
    subspace, readout = fitted.proj_left.T[kept], fitted.proj_right[kept]
    return bl.Erase(target, site, subspace, readout, fitted.bias, positions=positions)


def erasure(
    model: bl.Model,
    activations: Activations,
    site: str,
    y: Any,
    *,
    groups: Any = None,
    seed: int = 0,
    randoms: int = 5,
    split: Any = None,
    task: TaskName = "classification",
) -> Erasure:
    """Erase a concept at the tokens that were probed, against random edits of the same size.

    Args:
        model: The one that `activations` came from.
        activations: What `collect` returned.
        site: Where to erase.
        y: Each example's label.
        groups: As for `sweep`.
        seed: Seeds the split and the random subspaces.
        randoms: The number of random subspaces.
        split: As for `sweep`. The eraser is fitted on "train", and tried on "test".
        task: "classification" or "regression".

    Returns:
        The effects on the next token with their intervals in `estimates`, each test example's own
        in `effects`, and the fitted eraser in `edge`.

    Example:
        >>> texts = [f"{n} and the {word}" for n in range(20) for word in ("dog", "dogs")]
        >>> activations = probes.collect(model, texts, site)
        >>> found = probes.erasure(model, activations, site, y[:40], randoms=2)
        >>> found.effects["divergence"].shape  # The eraser and two controls, on 8 examples.
        (3, 8)
    """
    if not (isinstance(activations, Activations) and (inputs := activations._inputs)):
        raise DataError("erasure needs the result of probes.collect. Else use probes.leace.")
    if inputs.pool in ("max", "none"):
        raise DataError(
            f"An eraser cannot be fitted to activations with pool={inputs.pool!r}. Collect them "
            'with pool="mean".'
        )
    if not isinstance(randoms, int | np.integer) or randoms < 2:
        raise DataError(f"randoms is {randoms!r}. Ask for two random subspaces or more.")
    x, groups = activations[site], activations._grouping(groups, split)
    shared = Task(y, len(x), None, groups, seed, 1, split, task)
    edge = leace(AGENT, site, x[shared.train], shared.y[shared.train], task=task)
    seeds = generator(seed, 5).integers(2**32, size=randoms).tolist()
    edges = [edge, *(edge.at_random(one, like=x[shared.train]) for one in seeds)]

    test = activations.examples[shared.test]
    found = pd.concat(list(_behaviour(model, inputs, test, edges)), axis=1)[test.index]
    effects = {name: found.loc[name].to_numpy() for name in EFFECTS[:3]}
    held, variance = torch.from_numpy(x[shared.test]), x[shared.train].var(axis=0).sum()
    moved = [(one.erased(held) - held).square().sum(dim=1).numpy() / variance for one in edges]
    return Erasure(edge, effects | {"moved": np.array(moved, float)}, shared.groups[shared.test])


def _behaviour(
    model: bl.Model, inputs: Inputs, test: pd.DataFrame, edges: Sequence[bl.Erase]
) -> Iterator[pd.DataFrame]:
    """For each batch, a table with a row for each effect and eraser, and a column an example."""
    texts = [examples for _, examples in test.groupby("input")]
    for batch in batches(texts, _BATCH_TOKENS, lambda examples: examples["position"].max() + 1):
        whole = [inputs.ids[examples["input"].iloc[0]] for examples in batch]
        ends = [examples["position"].tolist() for examples in batch]
        read = [sorted({at for i in examples.index for at in inputs.read[i]}) for examples in batch]
        pairs = zip(whole, ends, strict=True)
        following = torch.tensor([(ids[at + 1 :] or [-1])[0] for ids, x in pairs for at in x])
        graphs = [bl.Graph(), *(bl.Graph(replace(edge, positions=read)) for edge in edges)]
        before = next(predictions := _predictions(model, graphs, whole, ends))
        following, rows = following.to(before.device), {}
        for number, after in enumerate(predictions):
            fall = (before - after).nan_to_num()  # a token that the model rules out
            loss = fall.gather(1, following.clamp(min=0)[:, None])[:, 0]
            rows["divergence", number] = (before.exp() * fall).sum(dim=1)
            rows["changed", number] = before.argmax(dim=1) != after.argmax(dim=1)
            rows["loss", number] = loss.where(following >= 0, torch.nan)
        yield pd.DataFrame(
            [rows[key].float().tolist() for key in sorted(rows)],
            pd.MultiIndex.from_tuples(sorted(rows)),
            [example for examples in batch for example in examples.index],
        )


def _predictions(
    model: bl.Model, graphs: Sequence[bl.Graph], ids: list[list[int]], ends: list[list[int]]
) -> Iterator[Float[Tensor, "example vocab"]]:
    """Under each graph, the log-probabilities after each row's tokens at `ends`."""
    fed = [row[: max(places) + 1] for row, places in zip(ids, ends, strict=True)]
    for first in range(0, len(graphs), _TOGETHER):
        contexts = [bl.Context(model, graph) for graph in graphs[first : first + _TOGETHER]]
        if all(len(places) == 1 for places in ends):  # No logits are needed at other tokens.
            bl.together(*contexts).feed({AGENT: fed})
            yield from (ctx.logits(AGENT).log_softmax(dim=1) for ctx in contexts)
            continue
        for ctx in contexts:
            rows = zip(ctx.logits(AGENT, fed), ends, strict=True)
            yield torch.cat([row[at] for row, at in rows]).log_softmax(dim=1)
