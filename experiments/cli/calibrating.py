"""The command that checks the statistics."""

from typing import Annotated

from typer import Option

from bridgelens import BridgelensError

from . import terminal


def calibrate(
    samples: Annotated[
        int, Option(min=100, max=10**6, help="Simulated samples for each test's error rate.")
    ] = 10_000,
    seed: Annotated[int, Option(min=0, help="Seeds the simulations.")] = 0,
) -> None:
    """Simulate how often intervals cover and tests err. Exits with 1 if a limit is missed."""
    from ..reporting.display import grid
    from ..simulations.calibration import simulate

    table = simulate(samples, seed)
    shown = table[["found", "limit"]].map("{:.2%}".format)
    terminal.show(grid(table.assign(**shown)))
    if missed := int((~table["passed"]).sum()):
        raise BridgelensError(
            f"{missed} of {len(table)} checks missed their limit. With few samples that may be "
            "chance: raise --samples."
        )
