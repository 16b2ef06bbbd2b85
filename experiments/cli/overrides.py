"""The flags that change a protocol."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from bridgelens import BridgelensError

from ..config import protocol as protocols
from ..config import studies
from ..datasets.items import COLUMNS, ENCODING, OPTIONS, column_pairs
from . import options


@dataclass(frozen=True)
class Overrides:
    """The flags for a protocol's top-level keys, then `--set` and those that are short for it."""

    seed: options.Seed = None
    dtype: options.Dtype = None
    chat_template_kwargs: options.TemplateKwargs = None
    date: options.Date = None
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a setting: a dotted key and a TOML value. Repeat it for more.",
        ),
    ] = None
    no_gates: Annotated[bool, Option("--no-gates", help="Short for --set gates=false.")] = False
    features: Annotated[
        list[str] | None,
        Option("--feature", metavar="NAME", help="An entry of the setting `features`. Repeat it."),
    ] = None
    items: Annotated[
        Path | None, Option(metavar="FILE", help="Your own items: --set items=FILE.")
    ] = None
    encoding: options.Encoding = None
    columns: Annotated[
        list[str] | None,
        Option(
            "--column",
            metavar="OURS=THEIRS",
            help="Read a column of the items under our name, as in question=stem. Repeat it.",
        ),
    ] = None
    sender: options.Sender = None
    translator: options.Translator = None

    def top_level(self) -> dict[str, Any]:
        keys = {"seed": self.seed, "dtype": self.dtype, "date": self.date}
        return keys | {"chat_template_kwargs": template_kwargs(self.chat_template_kwargs)}

    def settings(self) -> dict[str, Any]:
        each = (protocols.assignments([text]) for text in self.assignments or ())
        given = [("--set", *pair) for setting in each for pair in setting.items()]
        return _merge([*given, *((flag, *pair) for flag, pair in self._shorthands().items())])

    def plan(self, source: str, **keys: Any) -> protocols.Plan:
        """`keys` are the top-level keys for which the command has flags of its own."""
        keys |= self.top_level()
        for flag, (key, _) in self._shorthands().items():
            protocol, files = protocols.read(source, **keys)
            near = [file.parent for file in files if file.parent != protocols.SHIPPED]
            key = "items" if key in OPTIONS else key.partition(".")[0]
            if key not in studies.find(protocol.study, near).model_fields:
                raise BridgelensError(
                    f"{flag} gives the setting {key!r}, which the study {protocol.study} does not "
                    "have. Leave it out: `bridgelens show` prints a protocol's settings."
                )
        return protocols.plan(source, self.settings(), **keys)

    def _shorthands(self) -> dict[str, tuple[str, Any]]:
        given: dict[str, tuple[str, Any]] = {}
        if self.no_gates:
            given["--no-gates"] = "gates", False
        for name in self.features or ():
            if Path(name).suffix:
                raise BridgelensError(f"--feature takes a name. For a file, give --items {name}.")
        if self.features:
            given["--feature"] = "features", list(self.features)
        if self.items is not None:
            given["--items"] = "items", str(self.items)
        if self.encoding:
            given["--encoding"] = ENCODING, self.encoding
        if self.columns:
            given["--column"] = COLUMNS, column_pairs(self.columns)
        if self.sender:
            given["--sender"] = "sender.model", self.sender
        if self.translator:
            given["--translator"] = "sender.translator", str(self.translator)
        return given


def checkpoints(models: Sequence[str], revisions: Sequence[str]) -> list[tuple[Any, Any]]:
    """Each run's model and revision, where None leaves the protocol's."""
    if models[1:] and revisions and len(revisions) != len(models):
        raise BridgelensError(
            f"There are {len(models)} of --model and {len(revisions)} of --revision. Give each "
            "model its revision, in the same order."
        )
    count = max(len(models), len(revisions), 1)
    each = (some if some[1:] else [next(iter(some), None)] * count for some in (models, revisions))
    found = list(zip(*each, strict=True))
    if len(set(found)) < count:
        raise BridgelensError("The same --model and --revision are given twice. Give each once.")
    return found


def template_kwargs(texts: Sequence[str] | None) -> dict[str, Any] | None:
    """What --chat-template-kwargs gives, as assignments or as JSON."""
    flag = "--chat-template-kwargs"
    pairs: list[tuple[str, Any]] = []
    for text in texts or ():
        try:
            if text.lstrip().startswith("{"):
                pairs += json.loads(text, object_pairs_hook=_variables).items()
            else:
                pairs += protocols.assignments([text], flag).items()
        except (ValueError, RecursionError) as error:
            raise BridgelensError(
                f"{flag} {text!r:.80} is not JSON: {error}. Write it as enable_thinking=false."
            ) from None
    found = _variables(pairs)
    if slips := [name for name, value in found.items() if value in ("True", "False")]:
        raise BridgelensError(
            f"{flag} would give {slips[0]} the text {found[slips[0]]!r}, which a template takes as "
            "true. Write true or false."
        )
    return found or None


def _variables(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise BridgelensError(f"--chat-template-kwargs gives {key!r} {count} times. Keep one.")
    return dict(pairs)


def _merge(given: Sequence[tuple[str, str, Any]]) -> dict[str, Any]:
    """The settings from each flag's key and value. No two may give a setting or a part of it."""
    keys = [(flag, protocols.split_key(key)) for flag, key, _ in given]
    for (first, one), (second, other) in combinations(keys, 2):
        if (shared := one[: len(other)]) == other[: len(one)]:
            raise BridgelensError(
                f"The setting {'.'.join(shared)!r} is given twice, by {first} and by {second}. "
                "Keep one of the two."
            )
    return {key: value for _, key, value in given}
