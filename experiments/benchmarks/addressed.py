"""Questions about three partners: through an addressed link, a plain link, and messages."""

from __future__ import annotations

import time

from pandas import DataFrame

from bridgelens.designs.channels import CHANNELS, Link
from bridgelens.designs.channels.trials import Crowd
from bridgelens.designs.linked.batch import Batch
from bridgelens.designs.linked.episodes import draw
from bridgelens.designs.linked.trials import run
from bridgelens.designs.linked.wordings import KINDS, Materials

from .setup import WEIGHT, Setup


def benchmark(setup: Setup) -> DataFrame:
    """The four agents have read their cards. Each time covers connecting and seven questions."""
    episodes = draw(setup.rows, 0)
    crowd = Crowd(Batch(setup.model, episodes, Materials(kinds=KINDS)))
    channels = {name: CHANNELS[name] for name in ("addressed", "text-tagged")}
    seconds: dict[str, list[float]] = {}
    for name, channel in [*channels.items(), ("plain", Link(weight=WEIGHT))] * setup.repeats:
        start = time.perf_counter()
        run(episodes, [crowd.under(name, channel, {})])
        seconds.setdefault(name, []).append(time.perf_counter() - start)
    table = DataFrame({"seconds": {name: min(times) for name, times in seconds.items()}})
    return table.assign(**{"times addressed": table["seconds"] / table["seconds"]["addressed"]})
