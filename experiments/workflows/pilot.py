"""From a protocol to its pilot, and from the finished pilot to a protocol that is ready to run."""

from __future__ import annotations

import textwrap
from pathlib import Path

from bridgelens.designs import Choice

from ..config import studies
from ..config.protocol import Plan, Protocol
from ..results.run import Run
from ..utils import files


def pilot_plan(plan: Plan, n: int | None) -> Plan:
    study, default_n = plan.study.pilot()
    changes = {
        "description": f"The pilot that chooses settings for {plan.name}.",
        "n": min(default_n, study.item_count() or default_n) if n is None else n,
        "settings": studies.settings_of(study),
    }
    protocol = studies.validate(Protocol, plan.protocol.model_dump() | changes, "The pilot")
    return Plan(f"{plan.name}-pilot", protocol, study, allow_changed_code=plan.allow_changed_code)


def write_ready(plan: Plan, pilot: Run, path: Path) -> Choice:
    """Write the plan's protocol with what its pilot chose, pinned to the revision it chose on."""
    choice = pilot.study.choice(pilot.trials)
    settings = {**plan.protocol.settings, **choice.settings}
    study = studies.validate(type(plan.study), settings, "What the pilot chose", "settings")
    changes = {"n": choice.n, "settings": studies.settings_of(study)}
    protocol = plan.protocol.model_copy(update=changes | {"revision": pilot.manifest.revision})
    verdict = "" if choice.proceed else "The pilot did NOT meet its conditions for going on. "
    note = f"{verdict}{choice.reason} (Pilot protocol {pilot.manifest.protocol_hash[:12]}.)"
    comment = "".join(f"# {line}\n" for line in textwrap.wrap(note, 98))
    files.write_new(
        {path: comment + protocol.toml()}, "The pilot is kept: give --write another file."
    )
    return choice
