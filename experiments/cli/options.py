"""The arguments and flags that several commands share.

A dataclass is a group of flags. A command that has a parameter of that type gets a flag for each
of its fields.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..execution.resources import Resources

Protocol = Annotated[
    str, Argument(metavar="PROTOCOL", help="A name from `bridgelens list`, or a TOML file.")
]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="The folder of a finished run.")]

Model = Annotated[str | None, Option(help="A hub name or a folder.")]
Revision = Annotated[str | None, Option(help="The model's commit, branch or tag.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16, float16 or auto.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: the best.")]
TemplateKwargs = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE",
        help="A variable of the chat template, such as enable_thinking=false, or a JSON object.",
    ),
]
Date = Annotated[
    str | None, Option(help="The day that the chat template shows, such as 2026-01-31.")
]
N = Annotated[
    int | None, Option(help="The number of episodes, or the most for a test that stops early.")
]
Seed = Annotated[int | None, Option(help="The seed that the episodes come from.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="That of your file, such as cp1250 or shift_jis.")
]
Sender = Annotated[
    str | None, Option(metavar="MODEL", help="The partner's model, if it is not the receiver's.")
]
Translator = Annotated[
    Path | None, Option(metavar="FILE", help="From the sender's KV cache to the receiver's.")
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The run folder. Default: this run's own, under runs/.")
]
OwnStudy = Annotated[
    str | None, Option(metavar="MODULE:CLASS", help="Import this, for a run of your own study.")
]


@dataclass(frozen=True)
class Hardware(Resources):
    """The flags that say what a run may use."""

    device: Device = None
    memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="What a batch may take beyond the model, such as 8GB. "
            "Default: 80% of what is free.",
        ),
    ] = None
    workers: Annotated[
        int | None, Option(help="Run on this many Ray workers, each with the model.")
    ] = None
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Join this Ray cluster: HOST:PORT or auto.")
    ] = None


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with each group's fields in place of the group."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += inspect.signature(groups[name], eval_str=True).parameters.values()
        else:
            flags.append(parameter)

    def expanded(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    expanded.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    expanded.__annotations__ = {flag.name: flag.annotation for flag in flags}
    expanded.__name__, expanded.__doc__ = command.__name__, command.__doc__
    return expanded
