"""The commands that read a protocol and run nothing."""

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


def show(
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
    """Print a protocol with every setting, as TOML that you can save, edit and run."""
    changes: dict[str, Any] = {"model": model, "n": n, "seed": seed, "dtype": dtype}
    changes |= {"revision": revision, "date": date}
    changes["chat_template_kwargs"] = template_kwargs(chat_template_kwargs)
    overrides = Overrides(set_, no_gates, features, items, encoding, columns)
    shown, _ = protocols.read(protocol, **changes)
    if studies.is_own(shown.study):
        settings = protocols.overridden(shown.settings, overrides.settings(), None)
        shown = shown.model_copy(update={"settings": settings})
        say(f"Running this imports {shown.study}. Its settings are not checked here.", stderr=True)
    else:
        shown = _print_notes(overrides.plan(protocol, **changes)).protocol
    say(shown.toml().rstrip())


def freeze(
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
    """Hash a protocol before it runs, so that its report can say whether the run matched."""
    from ..store import freezing

    overrides = Overrides(set_, no_gates, features, items, encoding, columns)
    changes: dict[str, Any] = {"model": model, "n": n, "seed": seed, "dtype": dtype}
    changes |= {"revision": revision, "date": date}
    changes["chat_template_kwargs"] = template_kwargs(chat_template_kwargs)
    plan = _print_notes(overrides.plan(protocol, **changes))
    frozen = freezing.freeze(plan)
    say(f"{plan.name} was frozen on {frozen.frozen}, in {freezing.frozen_path(plan)}")
    say(f"SHA-256: {frozen.protocol_hash}", "bold")
    say("Publish or commit that file, then run the protocol with the same options.")


def _print_notes(plan: protocols.Plan) -> protocols.Plan:
    for note in plan.reading.notes if plan.reading else ():
        say(note, "yellow", stderr=True)
    return plan
