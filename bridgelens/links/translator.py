"""A fitted map from one model's KV cache to another's."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ..edges.translating import Entries
from ..engine.inputs.encoding import split_rows
from ..errors import BridgelensError, integer, is_integer, number
from ..model import Model
from ..utils.progress import tracked
from . import lexicon
from .entries import FlatEntries, batches, memories_of, side_by_side

_MOST_GAIN = 2.0  # An output that can hardly be predicted would be all noise at its full spread.


class Translator(nn.Module):
    """A `Splice`'s transform from one model to another. `Translator.fit` makes it.

    Each of the target's layers is a linear function of a few of the source's, and of the target's
    own embedding of the token that the source's layer 0 shows. A KV cache's first token is an
    attention sink with outlying values, so it becomes the target's usual first token.

    Args:
        weight: `[target layer, input, output]`, from standardised inputs to standardised outputs.
        bias: `[target layer, output]`.
        layers: For each of the target's layers, the source's that it reads.
        inputs: The mean and standard deviation of the source's entries, `[2, layer, entry]`.
        outputs: Those of the target's, and then its usual first token.
        heads: The target's number of key heads.
        models: The source and the target that it fits.
        known: The values of each of the source's tokens in its layer 0.
        embedded: The target's embedding of each, standardised. It follows the layers as an input.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> tiny = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=16))  # It is untrained.
        >>> small = bl.load(tiny, tokenizer=model.tokenizer)
        >>> texts = [f"We met on day {n}, and talked for hours." for n in range(20)]
        >>> translator = bl.Translator.fit(small, small.untrained(seed=1), texts, progress=False)
        >>> edge = bl.Splice("B", "A", transform=translator)
    """

    inputs: Tensor
    outputs: Tensor
    known: Tensor | None
    embedded: Tensor

    def __init__(
        self,
        weight: Float[Tensor, "layer input output"],
        bias: Float[Tensor, "layer output"],
        layers: Sequence[Sequence[int]],
        inputs: Float[Tensor, "2 source_layer entry"],
        outputs: Float[Tensor, "3 layer output"],
        heads: int,
        models: tuple[str, str],
        known: Float[Tensor, "vocab value"] | None = None,
        embedded: Float[Tensor, "vocab width"] | None = None,
    ) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)
        fitted = {"inputs": inputs, "outputs": outputs, "known": known, "embedded": embedded}
        for name, held in fitted.items():
            self.register_buffer(name, held)
        self._layers, self._heads, self.trained_for = tuple(map(tuple, layers)), heads, models

    def __repr__(self) -> str:
        return f"<Translator from {' to '.join(self.trained_for)}>"

    def _fields(self) -> dict[str, Any]:
        more = {"layers": self._layers, "heads": self._heads, "models": self.trained_for}
        return {**self.state_dict(), **more}

    @classmethod
    def fit(
        cls,
        source: Model,
        target: Model,
        texts: Sequence[Any],
        *,
        near: int = 4,
        ridge: float = 30.0,
        progress: bool = True,
    ) -> Translator:
        """Fits by ridge regression, on tokens of the two models that end at the same character.

        Args:
            source: The model whose KV cache is read.
            target: The model that reads it.
            texts: Texts or chats that both read, of the kind that the link will carry.
            near: How many of the source's layers, nearest in relative depth, each of the target's
                reads besides layer 0.
            ridge: The penalty on the weights of the standardised inputs.
            progress: Whether to show a progress bar.
        """
        if not (isinstance(source, Model) and isinstance(target, Model)):
            raise BridgelensError("Translator.fit takes two models from bl.load, and then texts.")
        if not number("ridge", ridge, least=0):
            raise BridgelensError("ridge must be above 0, since some inputs repeat others.")
        layers = _nearest(source.n_layers, target.n_layers, integer("near", near, least=1))
        texts = split_rows(texts)
        if lexicon.differ(source, target) and any(map(_is_ids, texts)):
            raise BridgelensError("Token ids mean other words to these two models. Give texts.")
        rows = [(source.tokenize(text), target.tokenize(text)) for text in texts]
        for model, lengths in zip((source, target), zip(*rows, strict=True), strict=False):
            if (longest := max(map(len, lengths))) > model._limit:
                raise BridgelensError(
                    f"A text has {longest} tokens, past the {model._limit} of {model.name}. Cut it."
                )
        pairs = [_pair_tokens(source, target, *row) for row in rows]
        layer = source._backend.sites.common_layer()
        needed = 2 * layer.key_heads * layer.key_width * len(layers[0]) + target.width
        if (found := sum(len(pair) for pair in pairs)) < needed:
            raise BridgelensError(
                f"The texts have {found} tokens to pair, and each layer has {needed} inputs. Give "
                f"about {10 * needed} tokens, or lower Translator.fit's near."
            )

        known, embedded = lexicon.first_values(source), lexicon.embed_tokens(source, target)
        sums, first = _Sums(layers), []
        for batch in tracked(
            list(batches([max(map(len, row)) for row in rows])), "Fitting a translator", progress
        ):
            x, y = (
                memories_of(model, [rows[row][side] for row in batch])
                for side, model in enumerate((source, target))
            )
            first.append(torch.stack([memory[0] for memory in y]).sum(0))
            theirs, ours = (
                torch.cat([m[pairs[row][:, side]] for m, row in zip(memories, batch, strict=True)])
                for side, memories in enumerate((x, y))
            )
            tokens = lexicon.nearest(theirs[:, 0].chunk(2, dim=1)[1], known).to(target.device)
            sums.add([*theirs.to(target.device).unbind(1), embedded[tokens]], ours)
        weight, (*inputs, (mean, scale)), outputs = sums.solve(ridge)
        outputs = torch.cat([outputs, torch.stack(first).sum(0, keepdim=True) / len(rows)])
        heads = target._backend.sites.common_layer().key_heads
        models = source.identity, target.identity
        tables = known.to(target.device), embedded.sub_(mean).div_(scale).bfloat16()
        bias = torch.zeros_like(outputs[0])
        return cls(weight, bias, layers, torch.stack(inputs, 1), outputs, heads, models, *tables)

    def forward(
        self, keys: Entries, values: Entries, index: Int[Tensor, " token"] | None = None
    ) -> tuple[Entries, Entries]:
        """The target's keys and values.

        Args:
            keys: The source's, unrotated, `[token, layer, key head, d]`.
            values: The same shape.
            index: Each token's place in its KV cache. By default, none is the first.
        """
        x = side_by_side(keys, values).to(self.weight)
        inputs, last = ((x - self.inputs[0]) / self.inputs[1]).unbind(1), []
        if self.known is not None:
            tokens = lexicon.nearest(values[:, 0].flatten(1).to(self.known), self.known)
            last.append(self.embedded[tokens].to(x))
        parts = zip(self._layers, self.weight.unbind(), strict=True)
        by_layer = [torch.cat([*(inputs[n] for n in read), *last], 1) @ w for read, w in parts]
        y = torch.stack(by_layer, 1)
        y = (self.outputs[0] + self.outputs[1] * (y + self.bias)).to(keys.device)
        if index is not None:
            y = y.where(index[:, None, None] > 0, self.outputs[2].to(y))
        new_keys, new_values = y.unflatten(-1, (2, self._heads, -1)).unbind(2)
        return new_keys, new_values


class _Sums:
    """The normal equations, with each pair of inputs summed once. Every layer reads the last."""

    def __init__(self, layers: Sequence[Sequence[int]]) -> None:
        self._layers, self._count = [(*read, -1) for read in layers], 0
        self._origins: list[Tensor] = []
        self._sums: dict[object, Any] = {}

    def add(self, inputs: Sequence[Float[Tensor, "token input"]], outputs: FlatEntries) -> None:
        if not len(outputs):
            return
        # Sums about the first batch's mean lose little in float32.
        self._origins = self._origins or [one.mean(0) for one in (*inputs, outputs)]
        *x, y = (one - mean for one, mean in zip((*inputs, outputs), self._origins, strict=True))
        self._count += len(y)
        for place, one in enumerate((*x, y)):
            self._add(place, torch.stack([one.sum(0), one.square().sum(0)]))
        for a, b in {(a, b) for read in self._layers for a in read for b in read if a <= b}:
            self._add((a, b), x[a].T @ x[b])
        for layer, read in enumerate(self._layers):
            self._add(("y", layer), torch.cat([x[n] for n in read], 1).T @ y[:, layer])

    def _add(self, name: object, part: Tensor) -> None:
        self._sums[name] = self._sums[name].add_(part) if name in self._sums else part

    def solve(self, ridge: float) -> tuple[Tensor, list[Tensor], Tensor]:
        """The weights, and the mean and standard deviation of each input and of the outputs."""
        sums, count = self._sums, self._count
        moments = (sums[place] / count for place in range(len(self._origins)))
        spreads = [torch.stack([m, (sq - m.square()).clamp(min=1e-12).sqrt()]) for m, sq in moments]
        *x, y = (spread.cpu().double() for spread in spreads)
        weights, factored, factor = [], None, torch.empty(0)
        for layer, read in enumerate(self._layers):
            mean, scale = torch.cat([x[n] for n in read], 1)
            if read != factored:
                blocks = [[sums[a, b] if a <= b else sums[b, a].T for b in read] for a in read]
                gram = torch.cat([torch.cat(row, 1) for row in blocks]).cpu().double()
                gram.addr_(mean, mean, alpha=-count).div_(scale).div_(scale[:, None])
                gram.diagonal().add_(ridge)
                factored, factor = read, torch.linalg.cholesky(gram)
            cross = sums.pop(("y", layer)).cpu().double().addr_(mean, y[0, layer], alpha=-count)
            cross /= scale[:, None] * y[1, layer]
            weight = torch.cholesky_solve(cross, factor)
            # A regression shrinks what it predicts, and shrunken keys draw too little attention.
            variance = (weight * (cross - ridge * weight)).sum(0) / count
            weights.append((weight * variance.clamp(min=_MOST_GAIN**-2).rsqrt()).float())
        for spread, origin in zip(spreads, self._origins, strict=True):
            spread[0] += origin
        return torch.stack(weights).to(spreads[0].device), spreads[:-1], spreads[-1]


def _is_ids(text: Any) -> bool:
    return isinstance(text, Tensor) or any(map(is_integer, text))


def _nearest(source: int, target: int, near: int) -> list[tuple[int, ...]]:
    """Layer 0 holds each token's identity, before any context is mixed in."""
    depths = np.linspace(0, source - 1, target)[:, None]
    closest = 1 + np.abs(np.arange(1, source) - depths).argsort(stable=True)[:, :near]
    return [(0, *sorted(row)) for row in closest.tolist()]


def _pair_tokens(
    source: Model, target: Model, one: list[int], other: list[int]
) -> Int[np.ndarray, "pair 2"]:
    """Tokens after the first that end at the same character. Two templates' own words differ."""
    if one == other:
        return np.arange(1, len(one))[:, None].repeat(2, axis=1)
    a, b = source.text.spell(one), target.text.spell(other)
    blocks = [(0, 0, len(a.text))]
    if a.text != b.text:
        blocks = [*SequenceMatcher(None, a.text, b.text, autojunk=False).get_matching_blocks()]
    same = {i + n: j + n for i, j, size in blocks if size > 3 for n in range(1, size + 1)}
    ours, theirs = (
        {end: token for token, end in enumerate(s.finished) if token and end == s.begun[token]}
        for s in (a, b)
    )
    found = [(token, theirs[same[end]]) for end, token in ours.items() if same.get(end) in theirs]
    return np.array(found, dtype=np.int64).reshape(-1, 2)
