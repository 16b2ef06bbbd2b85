from .results.comparison import compare, paired_tests
from .results.pooled import pool
from .results.run import Run
from .workflows.probe_runs import apply_probe, probe
from .workflows.runner import run

__all__ = ["Run", "apply_probe", "compare", "paired_tests", "pool", "probe", "run"]
