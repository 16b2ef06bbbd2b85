"""The commands that load a model."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import bridgelens as bl

from ..execution.resources import Resources
from ..utils import files
from ..utils.console import say
from . import options, terminal
from .overrides import Overrides, checkpoints, template_kwargs

BREACHED = 3
_AllowChangedCode = Annotated[
    bool, Option("--allow-changed-code", help="Keep rows that your study made before an edit.")
]


def run(
    protocol: options.Protocol,
    models: options.Models = None,
    n: options.N = None,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
    dtype: options.Dtype = None,
    out: options.Out = None,
    device: options.Device = None,
    revisions: options.Revisions = None,
    chat_template_kwargs: options.TemplateKwargs = None,
    date: options.Date = None,
    batch_size: options.BatchSize = None,
    memory: options.Memory = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    set_: options.Set = None,
    no_gates: options.NoGates = False,
    features: options.Features = None,
    items: options.Items = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    sender: options.Sender = None,
    translator: options.Translator = None,
    allow_changed_code: _AllowChangedCode = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the tokens, memory and time to expect.")
    ] = False,
) -> None:
    """Run a protocol and write its report. The same command again resumes."""
    resources = Resources(device, memory, workers, ray)
    overrides = Overrides(set_, no_gates, features, items, encoding, columns, sender, translator)
    given: dict[str, Any] = {
        "n": n,
        "seed": seed,
        "dtype": dtype,
        "date": date,
        "batch_size": batch_size,
    }
    given["chat_template_kwargs"] = template_kwargs(chat_template_kwargs)
    plans = [
        replace(
            resources.applied(
                overrides.plan(protocol, model=model, revision=at, **given), batch_size
            ),
            allow_changed_code=allow_changed_code,
        )
        for model, at in checkpoints(models or (), revisions or ())
    ]
    from ..workflows.seeds import parse_seeds
    from ..workflows.several_models import run_each, write_comparison

    several = None if seeds is None else parse_seeds(seeds, plans[0].protocol.seed)
    if seeds and "," in seeds and seed is not None:
        raise bl.BridgelensError("--seed and a list in --seeds both name the seeds. Keep one.")
    if dry_run:
        from ..workflows.forecasting import predict

        for note in plans[0].reading.notes if plans[0].reading else ():
            say(note, "yellow", stderr=True)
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
    model: options.Model = None,
    n: Annotated[int | None, Option("--n", help="The pilot's episodes.")] = None,
    seed: options.Seed = None,
    dtype: options.Dtype = None,
    out: options.Out = None,
    write: Annotated[
        Path | None,
        Option(metavar="FILE", help="The protocol to write. Default: PROTOCOL-MODEL.toml."),
    ] = None,
    device: options.Device = None,
    revision: options.Revision = None,
    chat_template_kwargs: options.TemplateKwargs = None,
    date: options.Date = None,
    batch_size: options.BatchSize = None,
    memory: options.Memory = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    set_: options.Set = None,
    features: options.Features = None,
    items: options.Items = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    sender: options.Sender = None,
    translator: options.Translator = None,
    allow_changed_code: _AllowChangedCode = False,
) -> None:
    """Choose a protocol's settings and sample size for a model, and write a ready protocol."""
    resources = Resources(device, memory, workers, ray)
    plan = Overrides(set_, False, features, items, encoding, columns, sender, translator).plan(
        protocol,
        model=model,
        seed=seed,
        dtype=dtype,
        revision=revision,
        chat_template_kwargs=template_kwargs(chat_template_kwargs),
        date=date,
        batch_size=batch_size,
    )
    plan = resources.applied(plan, batch_size)
    from ..workflows.pilot import pilot_plan, write_ready
    from ..workflows.writer import execute

    path = write or plan.home / f"{plan.name}-{files.slug(plan.protocol.model)}.toml"
    piloted = execute(
        replace(pilot_plan(plan, n), allow_changed_code=allow_changed_code), out, resources
    )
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
    from ..reporting.display import grid

    loaded = bl.load(
        model,
        dtype=None if dtype == "auto" else dtype,
        device=device,
        revision=revision,
        chat_template_kwargs=template_kwargs(chat_template_kwargs),
        date=date,
    )
    checks = bl.check(loaded)
    terminal.show(grid(checks))
    if failed := (checks["status"] == "failed").sum():
        raise bl.BridgelensError(
            f"{failed} of {len(checks)} checks failed. Do not rely on results from {model}."
        )
