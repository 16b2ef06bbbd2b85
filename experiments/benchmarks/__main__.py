"""Runs the benchmarks and prints their tables."""

from __future__ import annotations

from enum import StrEnum
from importlib import import_module
from typing import Annotated

import typer


class Name(StrEnum):
    questions = "questions"
    generation = "generation"
    sweep = "sweep"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def main(
    names: Annotated[list[Name] | None, typer.Argument(help="Default: all of them.")] = None,
    dtype: Dtype = Dtype.float32,
    device: str = "cpu",
    repeats: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Times bridgelens and its peers in turn. `difference` is the largest from our numbers."""
    import torch

    for name in names or Name:
        module = import_module(f"{__package__}.{name}")
        table = module.benchmark(getattr(torch, dtype), device, repeats)
        print(f"\n{module.__doc__}\n{table.to_string(float_format='{:.3g}'.format)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
