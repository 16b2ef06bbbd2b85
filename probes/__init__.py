"""Probes with control tasks."""

from .activations import Activations
from .collection import collect
from .estimators import LogisticProbe, MeanDifferenceProbe, MLPProbe, RidgeProbe
from .scores import estimates
from .storage import load, save
from .sweeps import Sweep, plot, sweep
from .tasks import control_task, grouped_split
from .training import Result, train

__all__ = [
    "Activations",
    "LogisticProbe",
    "MLPProbe",
    "MeanDifferenceProbe",
    "Result",
    "RidgeProbe",
    "Sweep",
    "collect",
    "control_task",
    "estimates",
    "grouped_split",
    "load",
    "plot",
    "save",
    "sweep",
    "train",
]
