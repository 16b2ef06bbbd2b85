"""The commands that train a link or a model organism."""

from __future__ import annotations

from collections.abc import Mapping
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

Out = Annotated[
    Path | None,
    Option(metavar="FILE", help="The link's file. Default: named after its kind and models."),
]
Steps = Annotated[int, Option(min=1, max=10**6, help="How many updates to make.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the cards of the training.")]
Audit = Annotated[bool, Option(help="Whether to audit the link once it is trained.")]
Numbered = Annotated[
    bool, Option(help="Whether to teach numbered options too, for a model that can answer them.")
]
Texts = Annotated[Path, Option(metavar="FILE", help="Ordinary text, of about 20,000 words.")]
Organism = Literal[
    "faithful", "unfaithful", "conciliatory", "bicameral", "self-model", "name-tracker", "detector"
]
ORGANISM_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def mark(
    model: options.Model = None,
    sender: options.Sender = None,
    translator: options.Translator = None,
    out: Out = None,
    steps: Steps = 400,
    numbered: Numbered = False,
    seed: Seed = 0,
    audit: Audit = True,
    n: options.N = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    revision: options.Revision = None,
) -> None:
    """Train a mark of ownership for a model, and audit it. The same command again resumes."""
    from bridgelens.designs.learning import lessons

    _require_audit(audit, n)
    job = _Job("mark", model, sender, translator, out, n, dtype, device, revision)
    marked = {"name": "trained", "channel": "marked", "file": str(job.file)}
    plans = [
        job.plan("marked", {"conditions.1": marked, "crowd.1": "trained"}),
        *(
            job.plan(f"marked-{what}", {"mark": str(job.file)})
            for what in ("decisions", "reflections")
        ),
    ]
    job.train(partial(lessons.mark, numbered=numbered), steps, seed, plans * audit)


def fuser(
    model: options.Model = None,
    sender: options.Sender = None,
    out: Out = None,
    steps: Steps = 200,
    seed: Seed = 0,
    audit: Audit = True,
    n: options.N = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    revision: options.Revision = None,
) -> None:
    """Train a small Cache-to-Cache fuser, and audit it. The same command again resumes."""
    from bridgelens.designs.learning import lessons

    _require_audit(audit, n)
    job = _Job("fuser", model, sender, None, out, n, dtype, device, revision)
    fused = {"name": "trained", "channel": "fused", "file": str(job.file)}
    plan = job.plan("channels", {"conditions": [fused], "controls": ["other-episode"]})
    job.train(lessons.fuser, steps, seed, [plan] * audit)


def translator(
    sender: Annotated[str, Option(metavar="MODEL", help="The model whose memory is read.")],
    texts: Texts,
    model: options.Model = None,
    out: Out = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    revision: options.Revision = None,
) -> None:
    """Fit a translator from one model's memory to another's, and measure what gets through."""
    from bridgelens.designs.learning import translating

    from ..datasets.tables import read_text
    from ..reporting.display import grid

    job = _Job("translator", model, sender, None, out, None, dtype, device, revision)
    if job.file.exists():
        raise bl.BridgelensError(f"{job.file} already exists. Give --out another file.")
    fitted, held_out = translating.passages(read_text(texts, limit=translating.MOST_BYTES))
    target = job.loaded()
    source = bl.load(sender, dtype=target.dtype, device=device)
    made = translating.fit(source, target, fitted)
    bl.Graph(bl.Splice("B", "A", transform=made)).save(job.file)
    say(f"Translator: {job.file}")
    terminal.show(grid(translating.evaluate(source, target, made, held_out)))


def organism(
    name: Annotated[Organism, Argument(help="Which organism to train.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for its adapter.")],
    model: Annotated[str, Option(help="The chat model to start from.")] = ORGANISM_BASE,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the training.")] = 0,
    steps: Annotated[
        int | None, Option(min=1, max=10**6, help="How many updates. Default: the organism's own.")
    ] = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    revision: options.Revision = None,
) -> None:
    """Train a model organism, which any study takes as --model DIR. The same command resumes."""
    from pandas import DataFrame

    from ..reporting.display import grid
    from ..workflows import organisms

    say(f"Loading {model}", stderr=True)
    base = bl.load(model, dtype=dtype, device=device, revision=revision)
    behaviour = organisms.train(name, base, out.expanduser(), seed, steps)
    shares = [(what, f"{share:.0%}") for what, share in behaviour.items()]
    terminal.show(grid(DataFrame(shares, columns=["on new examples, the organism", "share"])))
    say(f"Organism: {out}")


def _require_audit(audit: bool, n: int | None) -> None:
    if n is not None and not audit:
        raise bl.BridgelensError("--n sizes the audit, which --no-audit leaves out. Keep one.")


class _Job:
    """A link's models and file. Its audits are planned first, so that a slip costs no training."""

    def __init__(
        self,
        kind: str,
        model: str | None,
        sender: str | None,
        translator: Path | None,
        out: Path | None,
        n: int | None,
        dtype: str | None,
        device: str | None,
        revision: str | None,
    ) -> None:
        if translator and not sender:
            raise bl.BridgelensError("--translator needs --sender, the model that it reads.")
        self._options: dict[str, Any] = {
            "model": model,
            "n": n,
            "dtype": dtype,
            "revision": revision,
        }
        self._protocol, self._device = protocol.read("marked", **self._options)[0], device
        given = {"model": sender, "translator": translator and str(translator)}
        self._sender = given if sender else None
        names = (files.slug(name) for name in (sender, self._protocol.model) if name)
        self.file = (out or Path(f"{kind}-{'-to-'.join(names)}.safetensors")).expanduser()
        if not self.file.parent.is_dir():
            raise bl.BridgelensError(f"There is no folder {self.file.parent}. Make it first.")

    def plan(self, name: str, settings: Mapping[str, Any]) -> protocol.Plan:
        return protocol.plan(name, {**settings, "sender": self._sender}, **self._options)

    def loaded(self) -> bl.Model:
        from ..execution.worker import load

        say(f"Loading {self._protocol.model}", stderr=True)
        return load(self._protocol, self._device)

    def train(self, train: Any, steps: int, seed: int, audits: list[protocol.Plan]) -> None:
        from bridgelens.designs.chats import answering
        from bridgelens.designs.linked import senders
        from bridgelens.designs.study import require_chat

        from ..reporting.display import grid
        from ..workflows.writer import execute

        model = self.loaded()
        require_chat(model)
        receiver = answering(model)
        sender = senders.Sender.model_validate(self._sender) if self._sender else None
        source = senders.source(sender, receiver, {})
        terminal.show(grid(train(receiver, source, steps=steps, seed=seed, path=self.file).losses))
        say(f"Link: {self.file}")
        breached = False
        for plan in audits:
            run = execute(plan, None, Resources(), model)
            terminal.show_run(run)
            breached |= bool(run.report.breaches)
        if breached:
            raise Exit(BREACHED)
