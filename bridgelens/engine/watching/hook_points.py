"""An agent's sites as TransformerLens hook points."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from ...errors import BridgelensError
from ...models.sites import Sites, on_demand


class HookPoints(HookedRootModule):
    hook_dict: dict[str, HookPoint]

    def __init__(self, sites: Sites, grad: bool = False) -> None:
        super().__init__()
        self._sites, self._grad = sites, grad
        for name in sites.names:
            parent: Any = self
            *path, leaf = name.split(".")
            for step in path:
                if step not in parent._modules:
                    parent.add_module(step, nn.ModuleList() if step == "blocks" else nn.Module())
                parent = parent._modules[step]
            parent.add_module(leaf, HookPoint())
        self.setup()
        self.points: dict[str, HookPoint] = dict(self.hook_dict)
        """Of every site. `hook_dict` lists one that is installed on demand once it is named."""
        self.hook_dict = {site: point for site, point in self.points.items() if not on_demand(site)}

    def hook_points(self) -> Iterable[HookPoint]:
        return self.points.values()

    def forward(self, *args: object, **kwargs: object) -> None:
        raise BridgelensError(
            "An agent runs through its context. Add hooks here, with add_hook or `with "
            "hooks(...)`, then call ctx.feed, ctx.generate or ctx.score."
        )

    def add_hook(self, name: Any, *args: Any, **kwargs: Any) -> None:
        for site in self._named(name):
            super().add_hook(site, *args, **kwargs)

    def hooks(self, fwd_hooks: Sequence[Any] = (), *args: Any, **kwargs: Any) -> Any:
        named = [(site, fn) for name, fn in fwd_hooks for site in self._named(name)]
        return super().hooks(named, *args, **kwargs)

    def add_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().add_caching_hooks(self._named(names_filter), *args, **kwargs)

    def get_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().get_caching_hooks(self._named(names_filter), *args, **kwargs)

    def _named(self, name: Any) -> list[str]:
        """As in TransformerLens a name may be a filter. It may also have `*` for every layer.

        A filter takes the sites that are installed on demand only if it matches no other.
        """
        if isinstance(name, str):
            found = self._sites.expand(name)
        elif name is None or callable(name):
            matched = list(filter(name, self.points))
            found = [site for site in matched if not on_demand(site)] or matched
            if len(found) < len(matched) < len(self.points):
                warnings.warn(
                    f"The filter also matches {next(filter(on_demand, matched))}, which it leaves "
                    "out since it matches usual sites too. To hook such a site, list it by name.",
                    stacklevel=3,
                )
        else:
            found = [site for each in name for site in self._named(each)]
        if not found:
            kinds = dict.fromkeys(re.sub(r"\d+", "N", site) for site in self.points)
            raise BridgelensError(
                f"The hook's filter matches no site, so it would never run. The sites are "
                f"{', '.join(kinds)}."
            )
        self.hook_dict |= {site: self.points[site] for site in found}
        return found

    def hooked(self) -> Iterator[tuple[str, HookPoint]]:
        for site, point in self.points.items():
            if point.bwd_hooks and not self._grad:
                raise BridgelensError(
                    f"{site} has a backward hook, but this context computes no gradients. "
                    "Make it with grad=True."
                )
            if point._forward_hooks or point._forward_pre_hooks or point.bwd_hooks:
                yield site, point

    def copy_to(self, other: HookPoints) -> None:
        for site, point in self.hooked():
            for way, handles in (("fwd", point.fwd_hooks), ("bwd", point.bwd_hooks)):
                for handle in handles:
                    other.points[site].add_hook(handle.user_hook, way, handle.is_permanent)
