"""The commands that read a protocol and run nothing."""

from ..config import protocol as protocols
from ..config import studies
from ..utils.console import say, say_indented, warn
from . import options
from .overrides import Overrides


def list_() -> None:
    """List the shipped protocols."""
    for name in protocols.list_shipped():
        protocol, _ = protocols.read(name)
        say(name, "bold")
        say_indented(protocol.description)
        say_indented(f"{protocol.model}, n = {protocol.n}", "dim")


def show(
    protocol: options.Protocol,
    overrides: Overrides,
    model: options.Model = None,
    revision: options.Revision = None,
    n: options.N = None,
) -> None:
    """Print a protocol with every setting, as TOML that you can save, edit and run."""
    keys = {"model": model, "revision": revision, "n": n}
    shown, _ = protocols.read(protocol, **keys, **overrides.top_level())
    if studies.is_own(shown.study):
        settings = protocols.override_settings(shown.settings, overrides.settings(), None)
        shown = shown.model_copy(update={"settings": settings})
        say(f"Running this imports {shown.study}. Its settings are not checked here.", stderr=True)
    else:
        plan = overrides.plan(protocol, **keys)
        warn(*plan.notes)
        shown = plan.protocol
    say(shown.toml().rstrip())


def freeze(
    protocol: options.Protocol,
    overrides: Overrides,
    model: options.Model = None,
    revision: options.Revision = None,
    n: options.N = None,
) -> None:
    """Hash a protocol before it runs, so that its report can say whether the run matched."""
    from ..store import freezing

    plan = overrides.plan(protocol, model=model, revision=revision, n=n)
    warn(*plan.notes)
    frozen = freezing.freeze(plan)
    say(f"{plan.name} was frozen on {frozen.frozen}, in {freezing.frozen_path(plan)}")
    say(f"SHA-256: {frozen.protocol_hash}", "bold")
    say("Publish or commit that file, then run the protocol with the same options.")
