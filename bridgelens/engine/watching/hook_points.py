"""An agent's sites as TransformerLens hook points."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from ...errors import BridgelensError
from ...models.backend import hook_tables
from ...models.sites import Sites, on_demand


def named_point(site: str) -> HookPoint:
    point = HookPoint()
    point.name = site
    return point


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
        for site in self._resolve_sites(name):
            super().add_hook(site, *args, **kwargs)

    def hooks(
        self,
        fwd_hooks: Sequence[Any] = (),
        bwd_hooks: Sequence[Any] = (),
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        forward, backward = (
            [(site, fn) for name, fn in given for site in self._resolve_sites(name)]
            for given in (fwd_hooks, bwd_hooks)
        )
        return super().hooks(forward, backward, *args, **kwargs)

    def add_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().add_caching_hooks(self._resolve_sites(names_filter), *args, **kwargs)

    def get_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().get_caching_hooks(self._resolve_sites(names_filter), *args, **kwargs)

    def _resolve_sites(self, name: Any) -> list[str]:
        """As in TransformerLens a name may be a filter. It may also have `*` for every layer.

        A filter that passes every name leaves out the sites that are installed on demand.
        """
        if isinstance(name, str):
            found = self._sites.expand(name)
        elif name is None or callable(name):
            found = list(filter(name, self.points))
            if len(found) == len(self.points):
                found = [site for site in found if not on_demand(site)]
        else:
            found = [site for each in name for site in self._resolve_sites(each)]
        if not found:
            kinds = dict.fromkeys(re.sub(r"\d+", "N", site) for site in self.points)
            raise BridgelensError(
                f"The hook's filter matches no site, so it would never run. The sites are "
                f"{', '.join(kinds)}."
            )
        self.hook_dict |= {site: self.point(site) for site in found}
        return found

    def point(self, site: str) -> HookPoint:
        """That of a module's site is made when it is first named."""
        if site not in self.points:
            self.points[site] = self.mod_dict[site] = named_point(site)
        return self.points[site]

    def points_with_hooks(self) -> Iterator[tuple[str, HookPoint]]:
        for site, point in self.points.items():
            if (point._backward_hooks or point._backward_pre_hooks) and not self._grad:
                raise BridgelensError(
                    f"{site} has a backward hook, but this context computes no gradients. "
                    "Make it with grad=True."
                )
            if any(hook_tables(point)):
                yield site, point

    def forward_hooks(self) -> Iterator[tuple[str, object]]:
        """Each function that the user gave, whether to TransformerLens or to torch."""
        for site, point in self.points_with_hooks():
            given = {handle.hook.id: handle.user_hook for handle in point.fwd_hooks}
            for key, hook in (point._forward_pre_hooks | point._forward_hooks).items():
                yield site, given.get(key, hook)

    def copy_to(self, other: HookPoints) -> None:
        for site, point in self.points_with_hooks():
            copy = other.point(site)
            ours = {handle.hook.id: handle for handle in (*point.fwd_hooks, *point.bwd_hooks)}
            adders = (
                copy.register_forward_pre_hook,
                copy.register_forward_hook,
                copy.register_full_backward_pre_hook,
                copy.register_full_backward_hook,
            )
            for table, add in zip(hook_tables(point), adders, strict=True):
                for key, hook in table.items():
                    if handle := ours.get(key):
                        way = "fwd" if table is point._forward_hooks else "bwd"
                        copy.add_hook(handle.user_hook, way, handle.is_permanent)
                    else:
                        add(hook)
