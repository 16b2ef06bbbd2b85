"""The commands that train a link or a model organism."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import bridgelens as bl

from ..config import protocol
from ..execution.resources import Resources
from ..utils import files
from ..utils.console import say
from . import options, terminal
from .running import BREACHED

Steps = Annotated[int, Option(min=1, max=10**6, help="How many updates to make.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the training.")]
Organism = Literal[
    "faithful", "unfaithful", "conciliatory", "bicameral", "self-model", "name-tracker", "detector"
]
ORGANISM_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class _Link:
    """The flags that give a link's receiver and its file."""

    model: options.Model = None
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="The link's file. Default: named after its kind and models."),
    ] = None
    dtype: options.Dtype = None
    device: options.Device = None
    revision: options.Revision = None

    @property
    def _keys(self) -> dict[str, Any]:
        return {"model": self.model, "dtype": self.dtype, "revision": self.revision}

    @property
    def _protocol(self) -> protocol.Protocol:
        return protocol.read("marked", **self._keys)[0]

    def file(self, kind: str, sender: str | None) -> Path:
        names = (files.slug(name) for name in (sender, self._protocol.model) if name)
        file = (self.out or Path(f"{kind}-{'-to-'.join(names)}.safetensors")).expanduser()
        if not file.parent.is_dir():
            raise bl.BridgelensError(f"There is no folder {file.parent}. Make it first.")
        return file

    def load_receiver(self) -> "bl.Model":
        from ..execution.worker import load

        say(f"Loading {self._protocol.model}", stderr=True)
        return load(self._protocol, self.device)


@dataclass
class _TrainedLink(_Link):
    """The flags of a link that is trained and then audited."""

    sender: options.Sender = None
    seed: Seed = 0
    audit: Annotated[bool, Option(help="Whether to audit the link once it is trained.")] = True
    n: options.N = None

    def train(
        self, teach: Any, file: Path, audits: Mapping[str, Any], translator: Path | None = None
    ) -> None:
        """`audits` has each protocol's settings. They are checked before any training is done."""
        from bridgelens.designs.chats import answering
        from bridgelens.designs.linked import senders
        from bridgelens.designs.study import require_chat

        from ..workflows.writer import execute

        if self.n is not None and not self.audit:
            raise bl.BridgelensError("--n sizes the audit, which --no-audit leaves out. Keep one.")
        if translator and not self.sender:
            raise bl.BridgelensError("--translator needs --sender, the model that it reads.")
        given = {"model": self.sender, "translator": translator and str(translator)}
        sender = given if self.sender else None
        plans = [
            protocol.plan(name, settings | {"sender": sender}, n=self.n, **self._keys)
            for name, settings in audits.items()
        ]
        require_chat(model := self.load_receiver())
        receiver = answering(model)
        checked = senders.Sender.model_validate(sender) if sender else None
        source = senders.source(checked, receiver, {})
        terminal.show_table(teach(receiver, source, seed=self.seed, path=file).losses)
        say(f"Link: {file}")
        breached = False
        for plan in plans if self.audit else ():
            run = execute(plan, None, Resources(), model)
            terminal.show_run(run)
            breached |= bool(run.report.breaches)
        if breached:
            raise Exit(BREACHED)


def mark(
    link: _TrainedLink,
    translator: options.Translator = None,
    steps: Steps = 400,
    numbered: Annotated[
        bool, Option(help="Whether to teach numbered options too, if the model can answer them.")
    ] = False,
) -> None:
    """Train a mark of ownership for a model, and audit it. The same command again resumes."""
    from bridgelens.designs.learning import lessons

    file = link.file("mark", link.sender)
    marked = {"name": "trained", "channel": "marked", "file": str(file)}
    audits = {
        "marked": {"conditions.1": marked, "crowd.1": "trained"},
        "marked-decisions": {"mark": str(file)},
        "marked-reflections": {"mark": str(file)},
    }
    link.train(partial(lessons.mark, steps=steps, numbered=numbered), file, audits, translator)


def fuser(link: _TrainedLink, steps: Steps = 200) -> None:
    """Train a small Cache-to-Cache fuser, and audit it. The same command again resumes."""
    from bridgelens.designs.learning import lessons

    file = link.file("fuser", link.sender)
    fused = {"name": "trained", "channel": "fused", "file": str(file)}
    audits = {"channels": {"conditions": [fused], "controls": ["other-episode"]}}
    link.train(partial(lessons.fuser, steps=steps), file, audits)


def translator(
    sender: Annotated[str, Option(metavar="MODEL", help="The model whose KV cache is read.")],
    texts: Annotated[Path, Option(metavar="FILE", help="Ordinary text, of about 20,000 words.")],
    link: _Link,
) -> None:
    """Fit a translator from one model's KV cache to another's, and measure what gets through."""
    from bridgelens.designs.learning import translating

    from ..datasets.tables import read_text

    if (file := link.file("translator", sender)).exists():
        raise bl.BridgelensError(f"{file} already exists. Give --out another file.")
    fitted, held_out = translating.passages(read_text(texts, limit=translating.MOST_BYTES))
    target = link.load_receiver()
    source = bl.load(sender, dtype=target.dtype, device=link.device)
    made = translating.fit(source, target, fitted)
    bl.Graph(bl.Splice("B", "A", transform=made)).save(file)
    say(f"Translator: {file}")
    terminal.show_table(translating.evaluate(source, target, made, held_out))


def organism(
    name: Annotated[Organism, Argument(help="Which organism to train.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for its adapter.")],
    model: Annotated[str, Option(help="The chat model to start from.")] = ORGANISM_BASE,
    seed: Seed = 0,
    steps: Annotated[
        int | None, Option(min=1, max=10**6, help="How many updates. Default: the organism's own.")
    ] = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    revision: options.Revision = None,
) -> None:
    """Train a model organism, which any study takes as --model DIR. The same command resumes."""
    from pandas import DataFrame

    from ..workflows import organisms

    say(f"Loading {model}", stderr=True)
    base = bl.load(model, dtype=dtype, device=device, revision=revision)
    behaviour = organisms.train(name, base, out.expanduser(), seed, steps)
    shares = [(what, f"{share:.0%}") for what, share in behaviour.items()]
    terminal.show_table(DataFrame(shares, columns=["on new examples, the organism", "share"]))
    say(f"Organism: {out}")
