"""Runs the benchmarks and prints their tables."""

from __future__ import annotations

import sys
from enum import StrEnum
from importlib import import_module
from typing import Annotated

import typer

import bridgelens as bl

from .setup import MODEL, RANDOM, Setup


class Name(StrEnum):
    batch = "batch"
    sample = "sample"
    questions = "questions"
    decoding = "decoding"
    forks = "forks"
    growth = "growth"
    ring = "ring"
    everyday = "everyday"
    steering = "steering"
    addressed = "addressed"
    startup = "startup"
    commands = "commands"
    sweep = "sweep"
    circuit = "circuit"
    probing = "probing"
    memory = "memory"
    tools = "tools"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def main(
    names: Annotated[list[Name] | None, typer.Argument(help="Default: all of them.")] = None,
    model: Annotated[
        str, typer.Option(help=f"A hub name, a folder or {RANDOM}. The last six use GPT-2.")
    ] = MODEL,
    dtype: Dtype = Dtype.float32,
    device: str = "cpu",
    rows: Annotated[int, typer.Option(min=1)] = 8,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Times bridgelens and its peers in turn. `difference` is how far their results differ."""
    setup = Setup(model, str(dtype), device, rows, repeats)
    try:
        for name in names or Name:
            module = import_module(f"{__package__}.{name}")
            print(f"\n{module.__doc__}", flush=True)
            print(module.benchmark(setup).to_string(float_format=_figure, na_rep=""))
    except bl.BridgelensError as error:
        sys.exit(f"Error: {error}")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    typer.run(main)
