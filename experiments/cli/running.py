"""The commands that run a study, or check a model or the statistics."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import bridgelens as bl

from ..config.protocol import Plan
from ..utils import files
from ..utils.console import say, warn
from . import options, terminal
from .overrides import Overrides, checkpoints, template_kwargs

BREACHED = 3


@dataclass(frozen=True)
class Running(options.Hardware):
    """The flags of `run` and `pilot` that may change when a run is resumed."""

    batch_size: Annotated[int | None, Option(help="The number of items in a batch.")] = None
    allow_changed_code: Annotated[
        bool, Option("--allow-changed-code", help="Keep rows that your study made before an edit.")
    ] = False

    def plan(self, protocol: str, overrides: Overrides, **keys: Any) -> Plan:
        plan = overrides.plan(protocol, batch_size=self.batch_size, **keys)
        return self.adjust(plan, self.batch_size, self.allow_changed_code)


def run(
    protocol: options.Protocol,
    *,
    models: Annotated[
        list[str] | None,
        Option("--model", help="A hub name or a folder. Repeat it to compare models."),
    ] = None,
    revisions: Annotated[
        list[str] | None,
        Option("--revision", help="The model's commit, branch or tag. Repeat it to compare them."),
    ] = None,
    n: options.N = None,
    seeds: Annotated[
        str | None,
        Option(
            metavar="COUNT|LIST",
            help="Repeat the study and pool it: on so many seeds from --seed on, or on 1,2,5.",
        ),
    ] = None,
    out: options.Out = None,
    overrides: Overrides,
    resources: Running,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the tokens, memory and time to expect.")
    ] = False,
) -> None:
    """Run a protocol and write its report. The same command again resumes."""
    plans = [
        resources.plan(protocol, overrides, model=model, revision=revision, n=n)
        for model, revision in checkpoints(models or (), revisions or ())
    ]
    from ..workflows.seeds import parse_seeds
    from ..workflows.several_models import run_each, write_comparison

    several = None if seeds is None else parse_seeds(seeds, plans[0].protocol.seed)
    if seeds and "," in seeds and overrides.seed is not None:
        raise bl.BridgelensError("--seed and a list in --seeds both name the seeds. Keep one.")
    if dry_run:
        from ..workflows.forecasting import predict

        warn(*plans[0].notes)
        for plan in plans:
            say(plan.protocol.model, "bold")
            terminal.show_forecast(predict(plan, resources))
        if several:
            say(f"That is for one of the {len(several)} seeds.")
        return
    runs = []
    for result in run_each(plans, several, out, resources):
        terminal.show_run(result)
        runs.append(result)
    if runs[1:]:
        comparison, page = write_comparison(runs, out)
        say()
        terminal.show_comparison(comparison, estimates=comparison.paired is None)
        say(f"Comparison: {page}")
    if any(result.report.breaches for result in runs):
        raise Exit(BREACHED)


def pilot(
    protocol: options.Protocol,
    *,
    model: options.Model = None,
    revision: options.Revision = None,
    n: Annotated[int | None, Option(help="The pilot's episodes.")] = None,
    out: options.Out = None,
    write: Annotated[
        Path | None,
        Option(metavar="FILE", help="The protocol to write. Default: PROTOCOL-MODEL.toml."),
    ] = None,
    overrides: Overrides,
    resources: Running,
) -> None:
    """Choose a protocol's settings and sample size for a model, and write a ready protocol."""
    plan = resources.plan(protocol, overrides, model=model, revision=revision)
    from ..workflows.pilot import pilot_plan, write_ready
    from ..workflows.writer import execute

    path = write or plan.home / f"{plan.name}-{files.slug(plan.protocol.model)}.toml"
    piloted = execute(pilot_plan(plan, n), out, resources)
    terminal.show_run(piloted)
    choice = write_ready(plan, piloted, path)
    if choice.reason not in piloted.report.finding:
        say(f"\n{choice.reason}")
    say(f"Protocol: {path}, with n = {choice.n}")
    if choice.proceed:
        quoted = shlex.quote(str(path))
        say(f"Next: bridgelens freeze {quoted} && bridgelens run {quoted}")
    else:
        say("The pilot did not meet its conditions for going on to a confirmatory run.", "bold red")


def check(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")],
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    revision: options.Revision = None,
    chat_template_kwargs: options.TemplateKwargs = None,
    date: options.Date = None,
) -> None:
    """Check that bridgelens computes exactly on a model. Exits with 1 if a check fails."""
    loaded = bl.load(
        model,
        dtype=None if dtype == "auto" else dtype,
        device=device,
        revision=revision,
        chat_template_kwargs=template_kwargs(chat_template_kwargs),
        date=date,
    )
    checks = bl.check(loaded)
    terminal.show_table(checks)
    if failed := (checks["status"] == "failed").sum():
        raise bl.BridgelensError(
            f"{failed} of {len(checks)} checks failed. Do not rely on results from {model}."
        )


def calibrate(
    samples: Annotated[
        int, Option(min=100, max=10**6, help="Simulated samples for each test's error rate.")
    ] = 10_000,
    seed: Annotated[int, Option(min=0, help="Seeds the simulations.")] = 0,
) -> None:
    """Simulate how often intervals cover and tests err. Exits with 1 if a limit is missed."""
    from ..simulations.calibration import simulate

    table = simulate(samples, seed)
    shown = table[["found", "limit"]].map("{:.2%}".format)
    terminal.show_table(table.assign(**shown))
    if missed := int((~table["passed"]).sum()):
        raise bl.BridgelensError(
            f"{missed} of {len(table)} checks missed their limit. With few samples that may be "
            "chance: raise --samples."
        )
