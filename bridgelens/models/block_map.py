"""Finds the sites of one block from what its modules were seen to do, and not by its family."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import BridgelensError
from . import places
from .module_map import FUSED, device_of
from .places import DERIVED, INSIDE, Place
from .sites import Layer, Shape, site_name
from .watch import Call, Side, Watch, key


@dataclass(frozen=True)
class _Addend:
    """What a block adds to the residual stream: the scaled sum of one or two modules' outputs."""

    calls: tuple[Call, ...]
    scale: float
    total: Tensor


class Finder:
    """Collects the places of sites, by the names that they have in one layer."""

    def __init__(self, watch: Watch, layer: int = 0) -> None:
        self.watch, self.layer, self.places = watch, layer, dict[str, Place]()

    def name(self, kind: str) -> str:
        return site_name(kind, self.layer)

    def view(self, kind: str, module: nn.Module, side: Side, shape: Shape | None = None) -> bool:
        """Adds a site that is the module's tensor, if that has an entry of this size a token."""
        if not (layout := self.watch.layout(module, side)):
            return False
        if math.prod(shape := shape or layout[1]) != math.prod(layout[1]):
            return False
        through = places.view(self.name(kind), shape, layout[0])
        self.places[self.name(kind)] = Place(module, side, shape, through)
        return True

    def scaled_view(
        self, kind: str, module: nn.Module, scale: float, plus: nn.Module | None = None
    ) -> None:
        """Adds a site that is a multiple of a module's output, or of its sum with another's."""
        if self.view(kind, module, "output") and (plus or scale != 1):
            plain = self.places[self.name(kind)]
            through = places.scaled_sum(plain.through, scale, scale)
            needs: Any = plus and (plus, "output")
            self.places[self.name(kind)] = Place(
                module, "output", plain.shape, through, needs=needs
            )

    def norm(self, prefix: str, call: Call | None) -> bool:
        """Adds a norm's input and output, and the two sites inside a LayerNorm or an RMSNorm."""
        if call is None or not call.is_simple or "Norm" not in type(call.module).__name__:
            return False
        norm, given, computed = call.module, call.input, call.computed
        assert given is not None and computed is not None
        if not (
            self.view(f"{prefix}.in", norm, "input") and self.view(f"{prefix}.out", norm, "output")
        ):
            return False
        eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        layout = self.watch.layout(norm, "output")
        if isinstance(eps, float) and layout == ((0, 1), given.shape[-1:]) and [*norm.parameters()]:
            gain, bias, centres = places.norm_gain(norm, given.to(device_of(norm)))
            x, scale = places.normalise(given, bool(centres), eps)
            error = (x / scale * gain.cpu() + bias.cpu() - computed).norm()
            if error <= (1e-3 if computed.itemsize >= 4 else 0.03) * computed.float().norm():
                names = self.name(f"{prefix}.scale"), self.name(f"{prefix}.normalized")
                through = places.inside_norm(names, norm, bool(centres), eps)
                for name, shape in zip(names, ((1,), tuple(given.shape[-1:])), strict=True):
                    self.places[name] = Place(
                        norm, "output", shape, through, INSIDE, (norm, "input")
                    )
        return True


class BlockMap(Finder):
    """One block's sites and token mixers.

    Attributes:
        attention: The module that computes attention, if there is one.
        description: Its heads and widths. Where its keys come from is left open.
        mlp: The MLP, if it is a plain function of one tensor.
    """

    def __init__(
        self, watch: Watch, layer: int, block: nn.Module, recurrent: nn.Module | None, config: Any
    ) -> None:
        super().__init__(watch, layer)
        self._block, self._whole, self._calls = block, watch.calls[block], watch.inside(block)
        seen = (x for call in self._calls for x in (call.input, call.output))
        self._seen = {*map(key, seen), key(self._whole.output)} - {None}
        self.attention = self._find_attention(recurrent)
        self._mixed = self._calls_through(self.attention or recurrent)
        self._scale, self._norm = 1.0, self._norm_before(self.attention or recurrent)
        mlp = getattr(block, "mlp", None) or getattr(block, "feed_forward", None)
        self._mlp = watch.calls.get(mlp) if isinstance(mlp, nn.Module) else None
        is_plain = self._mlp and self._mlp.is_simple and hasattr(block, "mlp")
        self.mlp = mlp if is_plain else None

        self._residual(getattr(config, "altup_active_idx", None))
        self._width = self.places[self.name("in")].shape[-1]
        self.description = self._heads(config) if self.attention else Layer()
        self._neurons()

    def _find_attention(self, recurrent: nn.Module | None) -> nn.Module | None:
        modules = [call.module for call in self._calls]
        if self.watch.attention or recurrent:
            return next((module for module in modules if module in self.watch.attention), None)
        return next((m for m in modules if re.search("Att(n|ention)$", type(m).__name__)), None)

    def _calls_through(self, module: nn.Module | None) -> list[Call]:
        """The calls inside a module, its own, and those that only pass its output on, as a norm."""
        if module not in self.watch.calls:
            return []
        found = [*self.watch.inside(module), self.watch.calls[module]]
        for call in self._calls[self._calls.index(found[-1]) + 1 :]:
            is_passed = key(call.input) == key(found[-1].output)
            if (call.is_simple and is_passed) or key(call.output) == key(found[-1].output):
                found.append(call)
        return found

    def _norm_before(self, module: nn.Module | None) -> Call | None:
        read = key(self.watch.calls[module].input) if module in self.watch.calls else None
        return next((c for c in self._calls if read is not None and key(c.output) == read), None)

    def _residual(self, active_stream: int | None) -> None:
        block, start = self._block, self._whole.input
        if not (self.view("in", block, "input") and self.view("out", block, "output")):
            raise BridgelensError("its layers do not take and give one entry for each token")
        assert start is not None
        if len(shape := self.places[self.name("in")].shape) == 1:
            self.view("resid_pre", block, "input")
            self.view("resid_post", block, "output")
            self._sums(start)
        elif active_stream is not None:  # Gemma 3n's layers work on one of several streams.
            for kind, side in (("resid_pre", "input"), ("resid_post", "output")):
                inner = places.view(self.name(kind), shape[1:])
                through = places.part(
                    inner, partial(torch.split, split_size_or_sections=1), active_stream, 0
                )
                self.places[self.name(kind)] = Place(block, side, shape[1:], through)  # type: ignore[arg-type]
            self.view("attn_out", self._mixed[-1].module, "output")
            last = self._calls_through(self._mlp.module if self._mlp else None)[-1]
            self.view("mlp_out", last.module, "output")

    def _sums(self, start: Tensor) -> None:
        """Finds what the mixer and the MLP add, by trying sums until one equals a tensor seen."""
        if self._norm and key(self._norm.input) == key(start):
            self.norm("ln1", self._norm)
        others = [call for call in self._calls if call not in self._mixed]
        if mixed := self._addend(start, self._mixed):
            mixer, self._scale = mixed.calls[0].module, mixed.scale
            self.scaled_view("attn_out", mixer, mixed.scale)
            later = self._calls[self._calls.index(mixed.calls[0]) + 1 :]
            if not (added := self._addend(mixed.total, later)):
                return
            if self.view("resid_mid", mixer, "output"):
                plain = self.places[self.name("resid_mid")]
                through = places.scaled_sum(plain.through, mixed.scale)
                needs: Any = self._block, "input"
                place = Place(mixer, "output", plain.shape, through, DERIVED, needs)
                self.places[self.name("resid_mid")] = place
            self._mlp_side(mixed.total, later, added)
        elif not self._mixed and (added := self._addend(start, others)):
            self._mlp_side(start, others, added)
        elif pair := self._side_by_side(start, others):
            self.view("attn_out", pair[0].module, "output")
            own = [call for call in others if call is not self._norm]
            self._mlp_side(start, own, _Addend(pair[1:], 1.0, start))

    def _mlp_side(self, read: Tensor, calls: list[Call], added: _Addend) -> None:
        plus = added.calls[0].module if added.calls[1:] else None
        self.scaled_view("mlp_out", added.calls[-1].module, added.scale, plus)
        first = next((call for call in calls if key(call.input) == key(read)), None)
        if first and self.norm("ln2", first):
            self.view("mlp_in", first.module, "input")
        elif self._mlp and key(self._mlp.input) == key(read):
            self.view("mlp_in", self._mlp.module, "input")

    def _addend(self, start: Tensor, calls: list[Call]) -> _Addend | None:
        scales = [1.0, *(x for x in vars(self._block).values() if type(x) is float and x != 0)]
        # A block may also scale its whole output.
        finals = [1.0, *(x.item() for x in self._block.buffers(recurse=False) if x.numel() == 1)]
        outputs = dict(_outputs(calls, start))
        for count, scale in product((1, 2), scales):
            for some in combinations(outputs, count):
                added = sum(map(outputs.__getitem__, some[1:]), outputs[some[0]]) * scale
                for total in (start + added, start.float() + added):
                    if not self._seen.isdisjoint(key(total * x) for x in finals):
                        return _Addend(some, scale, total)
        return None

    def _side_by_side(self, start: Tensor, others: list[Call]) -> tuple[Call, Call] | None:
        """The mixer's call and the MLP's, if both outputs are added to the block's input."""
        for (one, a), (other, b) in product(_outputs(self._mixed, start), _outputs(others, start)):
            if key(self._whole.output) in map(key, (a + b + start, start + a + b, start + b + a)):
                return one, other
        return None

    def _heads(self, config: Any) -> Layer:
        attention = self.attention
        assert attention is not None
        if heard := self.watch.attention.get(attention):
            (heads, width), (key_heads, value_width) = (x.shape[1::2] for x in (heard.q, heard.v))
        else:
            heads = getattr(config, "num_attention_heads", None) or 1
            key_heads = getattr(config, "num_key_value_heads", None) or heads
            width = value_width = self._width // heads
        if self._norm and self.name("ln1.out") in self.places:
            self.view("attn.in", attention, "input")
        shapes = {"q": (heads, width), "k": (key_heads, width), "v": (key_heads, value_width)}
        self._projections(attention, shapes, heard.v.transpose(1, 2) if heard else None)
        inside = self.watch.children(attention)
        if inside and inside[-1].is_simple:
            last = inside[-1].module
            is_linear = "Norm" not in type(last).__name__ and [*last.parameters()]
            if is_linear and self.view("z", last, "input", (heads, value_width)):
                name, shape = self.name("result"), (heads, self._width)
                through = places.head_results(name, heads, last, self._scale)
                self.places[name] = Place(last, "output", shape, through, INSIDE, (last, "input"))
        return Layer(heads, key_heads, width, value_width)

    def _projections(
        self, attention: nn.Module, shapes: dict[str, Any], values: Tensor | None
    ) -> None:
        """Adds q, k and v as they leave their projections, and the heads' inputs to those."""
        given = key(self.watch.calls[attention].input)
        norm = self._norm.module if self._norm else nn.Identity()
        reads_residual = self.name("ln1.out") in self.places or given == key(self._whole.input)
        for kind, module, split, which in self._find_projections(attention, shapes, values):
            shape, name = shapes[kind], self.name(kind)
            whole = partial(places.part, split=split, which=which) if split else lambda inner: inner
            self.places[name] = Place(module, "output", shape, whole(places.view(name, shape)))
            if reads_residual and key(self.watch.calls[module].input) == given:
                name, shape = self.name(f"{kind}_input"), (shape[0], self._width)
                pick = partial(_pick, split, which)
                through = whole(places.head_inputs(name, shape, norm, module, pick))
                needs: Any = self._block, "input"
                self.places[name] = Place(module, "output", shape, through, INSIDE, needs)

    def _find_projections(
        self, attention: nn.Module, shapes: dict[str, Any], values: Tensor | None
    ) -> Iterator[tuple[str, nn.Module, places.Split | None, int]]:
        """Yields each of q, k and v, its module, how that output splits, and which part it is."""
        sizes = {kind: math.prod(shape) for kind, shape in shapes.items()}
        by_head: places.Split = partial(_split_heads, shapes["q"][0], shapes["q"][1])
        outputs = {
            name: (module, self.watch.calls[module].output)
            for name, module in attention.named_children()
            if (layout := self.watch.layout(module, "output")) and layout[0] == (0, 1)
        }
        for name, (module, output) in outputs.items():
            assert output is not None
            kind, size = name.removesuffix("_proj"), output.shape[-1]
            if name in FUSED and size == sum(sizes.values()) and values is not None:
                in_blocks = partial(torch.split, split_size_or_sections=[*sizes.values()], dim=-1)
                splits: list[places.Split] = [in_blocks]
                if sizes["q"] == sizes["k"]:
                    splits.append(by_head)
                for split in (s for s in splits if key(s(output)[2]) == key(values)):
                    yield from ((each, module, split, n) for n, each in enumerate("qkv"))
                    break
            elif kind == "q" and size == 2 * sizes["q"]:  # Each head's output gate may follow it.
                if key(by_head(output)[0]) in self._seen:
                    yield kind, module, by_head, 0
            elif sizes.get(kind) == size:
                yield kind, module, None, 0

    def _neurons(self) -> None:
        """An MLP's function without weights, if it is as wide as its last projection's input."""
        if self._mlp and self.name("ln2.out") in self.places:
            self.view("mlp.in", self._mlp.module, "input")
        inside = self.watch.children(self._mlp.module if self._mlp else self._block)
        if inside and inside[-1].is_simple and (read := inside[-1].input) is not None:
            for call in inside[:-1]:
                is_weightless = call.is_simple and not [*call.module.parameters()]
                if is_weightless and call.input is not None and call.input.shape == read.shape:
                    self.view("pre", call.module, "input")
                    self.view("post", inside[-1].module, "input")
                    break
        for call in self._calls:
            if call.is_router and len(call.rest or ()) == 2 and _gives_weights(call):
                name, shape = self.name("expert_weights"), tuple(call.output.shape[-1:])  # type: ignore[union-attr]
                through = places.expert_weights(name)
                self.places[name] = Place(
                    call.module, "output", shape, through, DERIVED, None, True
                )


def _outputs(calls: list[Call], like: Tensor) -> Iterator[tuple[Call, Tensor]]:
    """The outputs that could be added to `like`. Of equal ones, the outermost module's is kept."""
    fitting = (c for c in calls if c.output is not None and c.output.numel() == like.numel())
    for call in {key(call.output): call for call in fitting}.values():
        assert call.output is not None
        yield call, call.output.reshape(like.shape)


def _gives_weights(router: Call) -> bool:
    """Whether it returns its logits, the chosen experts' weights, and their numbers."""
    logits, (weights, chosen) = router.output, router.rest or ()
    is_flat = logits is not None and logits.ndim == 2 and logits.is_floating_point()
    return is_flat and chosen.dtype == torch.long and getattr(weights, "shape", 0) == chosen.shape


def _split_heads(heads: int, width: int, x: Tensor) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (heads, -1)).split(width, dim=-1)


def _pick(split: places.Split | None, which: int, x: Tensor) -> Tensor:
    return split(x)[which] if split else x
