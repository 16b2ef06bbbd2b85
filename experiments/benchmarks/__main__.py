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
    questions = "questions"
    decoding = "decoding"
    forks = "forks"
    growth = "growth"
    sweep = "sweep"
    circuit = "circuit"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def main(
    names: Annotated[list[Name] | None, typer.Argument(help="Default: all of them.")] = None,
    model: Annotated[
        str, typer.Option(help=f"A hub name, a folder or {RANDOM}. The last two use GPT-2.")
    ] = MODEL,
    dtype: Dtype = Dtype.float32,
    device: str = "cpu",
    rows: Annotated[int, typer.Option(min=1)] = 8,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Times bridgelens and its peers in turn. `difference` is the largest from our numbers."""
    setup = Setup(model, dtype, device, rows, repeats)
    offline = [Name.questions, Name.decoding, Name.forks, Name.growth]
    try:
        if model == RANDOM and Name.batch in (names or ()):
            raise bl.BridgelensError(f"{RANDOM} has no tokenizer, so `batch` needs another model.")
        for name in names or (offline if model == RANDOM else Name):
            module = import_module(f"{__package__}.{name}")
            print(f"\n{module.__doc__}", flush=True)
            print(module.benchmark(setup).to_string(float_format="{:.3g}".format, na_rep=""))
    except bl.BridgelensError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    typer.run(main)
