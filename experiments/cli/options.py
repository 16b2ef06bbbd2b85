"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Protocol = Annotated[
    str, Argument(metavar="PROTOCOL", help="A name from `bridgelens list`, or a TOML file.")
]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="The folder of a finished run.")]

Model = Annotated[str | None, Option("--model", help="A hub name or a folder.")]
Revision = Annotated[str | None, Option("--revision", help="The model's commit, branch or tag.")]
Models = Annotated[
    list[str] | None, Option("--model", help="A hub name or a folder. Repeat it to compare models.")
]
Revisions = Annotated[
    list[str] | None,
    Option(
        "--revision", help="The model's commit, branch or tag. Repeat it to compare checkpoints."
    ),
]
Dtype = Annotated[str | None, Option("--dtype", help="float32, bfloat16, float16 or auto.")]
Device = Annotated[str | None, Option("--device", help="Such as cpu or cuda:1. Default: the best.")]
TemplateKwargs = Annotated[
    list[str] | None,
    Option(
        "--chat-template-kwargs",
        metavar="KEY=VALUE",
        help="A variable of the chat template, such as enable_thinking=false, or a JSON object.",
    ),
]
Date = Annotated[
    str | None, Option("--date", help="The day that the chat template shows, such as 2026-01-31.")
]
N = Annotated[
    int | None,
    Option("--n", help="The number of episodes, or the most for a test that stops early."),
]
Seed = Annotated[int | None, Option("--seed", help="The seed that the episodes come from.")]
Seeds = Annotated[
    str | None,
    Option(
        "--seeds",
        metavar="COUNT|LIST",
        help="Repeat the study and pool it: on so many seeds from --seed on, or on 1,2,5.",
    ),
]
BatchSize = Annotated[
    int | None, Option("--batch-size", help="Items a batch. It may change on resuming.")
]
Memory = Annotated[
    str | None,
    Option(
        "--memory",
        metavar="SIZE",
        help="What a batch may take beyond the model, such as 8GB. Default: 80% of what is free.",
    ),
]
Workers = Annotated[
    int | None, Option("--workers", help="Run on this many Ray workers, each with the model.")
]
Ray = Annotated[
    str | None, Option("--ray", metavar="ADDRESS", help="Join this Ray cluster: HOST:PORT or auto.")
]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting: a dotted key and a TOML value. Repeat it for more.",
    ),
]
NoGates = Annotated[bool, Option("--no-gates", help="Short for --set gates=false.")]
Features = Annotated[
    list[str] | None,
    Option("--feature", metavar="NAME", help="An entry of the setting `features`. Repeat it."),
]
Items = Annotated[
    Path | None, Option("--items", metavar="FILE", help="Your own items: --set items=FILE.")
]
Encoding = Annotated[
    str | None,
    Option("--encoding", metavar="NAME", help="That of your file, such as cp1250 or shift_jis."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="OURS=THEIRS",
        help="Read a column of the items under our name, as in question=stem. Repeat it for more.",
    ),
]
Sender = Annotated[
    str | None,
    Option("--sender", metavar="MODEL", help="The partner's model, if it is not the receiver's."),
]
Translator = Annotated[
    Path | None,
    Option("--translator", metavar="FILE", help="From the sender's memory to the receiver's."),
]
Out = Annotated[
    Path | None,
    Option("--out", metavar="DIR", help="The run folder. Default: this run's own, under runs/."),
]
OwnStudy = Annotated[
    str | None,
    Option("--study", metavar="MODULE:CLASS", help="Import this, for a run of your own study."),
]
