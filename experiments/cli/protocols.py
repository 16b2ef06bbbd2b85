"""The commands that read a protocol and run nothing."""

from collections.abc import Callable
from typing import Any

from ..config import protocol as protocols
from ..config import studies
from ..utils.console import say, say_indented
from . import options
from .overrides import Overrides, template_kwargs


def list_() -> None:
    """List the shipped protocols."""
    for name in protocols.list_shipped():
        protocol, _ = protocols.read(name)
        say(name, "bold")
        say_indented(protocol.description)
        say_indented(f"{protocol.model}, n = {protocol.n}", "dim")


def _with_protocol_flags(action: Callable[[str, Overrides, dict[str, Any]], None]) -> Any:
    """A command with the flags that change a protocol's settings and its top-level keys."""

    def command(
        protocol: options.Protocol,
        model: options.Model = None,
        n: options.N = None,
        seed: options.Seed = None,
        dtype: options.Dtype = None,
        revision: options.Revision = None,
        chat_template_kwargs: options.TemplateKwargs = None,
        date: options.Date = None,
        set_: options.Set = None,
        no_gates: options.NoGates = False,
        features: options.Features = None,
        items: options.Items = None,
        encoding: options.Encoding = None,
        columns: options.Columns = None,
    ) -> None:
        changes: dict[str, Any] = {"model": model, "n": n, "seed": seed, "dtype": dtype}
        changes |= {"revision": revision, "date": date}
        changes["chat_template_kwargs"] = template_kwargs(chat_template_kwargs)
        action(protocol, Overrides(set_, no_gates, features, items, encoding, columns), changes)

    # With functools.wraps, typer would read the action's parameters in place of these.
    command.__name__, command.__doc__ = action.__name__, action.__doc__
    return command


@_with_protocol_flags
def show(protocol: str, overrides: Overrides, changes: dict[str, Any]) -> None:
    """Print a protocol with every setting, as TOML that you can save, edit and run."""
    shown, _ = protocols.read(protocol, **changes)
    if studies.is_own(shown.study):
        settings = protocols.overridden(shown.settings, overrides.settings(), None)
        shown = shown.model_copy(update={"settings": settings})
        say(f"Running this imports {shown.study}. Its settings are not checked here.", stderr=True)
    else:
        shown = _print_notes(overrides.plan(protocol, **changes)).protocol
    say(shown.toml().rstrip())


@_with_protocol_flags
def freeze(protocol: str, overrides: Overrides, changes: dict[str, Any]) -> None:
    """Hash a protocol before it runs, so that its report can say whether the run matched."""
    from ..store import freezing

    plan = _print_notes(overrides.plan(protocol, **changes))
    frozen = freezing.freeze(plan)
    say(f"{plan.name} was frozen on {frozen.frozen}, in {freezing.frozen_path(plan)}")
    say(f"SHA-256: {frozen.protocol_hash}", "bold")
    say("Publish or commit that file, then run the protocol with the same options.")


def _print_notes(plan: protocols.Plan) -> protocols.Plan:
    for note in plan.reading.notes if plan.reading else ():
        say(note, "yellow", stderr=True)
    return plan
