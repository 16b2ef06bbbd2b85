"""A fitted probe as one safetensors file. Nothing is pickled."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bridgelens import BridgelensError
from bridgelens.utils.writing import write_whole

from .detection import Thresholds
from .estimators import LogisticProbe, MeanDifferenceProbe, MLPProbe, RidgeProbe
from .inputs import positive_class
from .regression import RegressionProbe
from .token_probes import AttentionProbe, RollingProbe, TokenProbe

FORMAT = 2
"""Format 1 lacks the probes that read every token, and all that a monitor needs to know."""
PROBES: dict[str, Any] = {
    "logistic": LogisticProbe,
    "ridge": RidgeProbe,
    "mean-difference": MeanDifferenceProbe,
    "mlp": MLPProbe,
    "attention": AttentionProbe,
    "rolling": RollingProbe,
    "regression": RegressionProbe,
}
_KEY = "bridgelens.probe"
_WEIGHTS = ("coef_", "intercept_", "hidden_coef_", "hidden_intercept_", "mean_")


def save(probe: Any, path: str | Path, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write a fitted probe. A file that is already there is replaced only by a whole one.

    Args:
        probe: A fitted probe of one of this package's classes, such as `result.probe`.
        path: The safetensors file to write.
        metadata: Texts to keep in the file's safetensors metadata, such as where it came from.

    Example:
        >>> probes.save(probes.LogisticProbe().fit(x, y), "probe.safetensors")
    """
    kind = next((name for name, cls in PROBES.items() if type(probe) is cls), None)
    if kind is None or not hasattr(probe, "coef_"):
        names = ", ".join(cls.__name__ for cls in PROBES.values())
        raise BridgelensError(f"Only a fitted {names} can be saved, such as result.probe.")
    about = {
        "format": FORMAT,
        "kind": kind,
        "settings": probe.get_params(),
        "classes": None if kind == "regression" else probe.classes_.tolist(),
        "positive": getattr(probe, "positive_", None),
        "site": getattr(probe, "site_", None),
        "pool": getattr(probe, "pool_", None),
        "thresholds": list(getattr(probe, "thresholds_", {}).items()),
    }
    weights = {k: np.ascontiguousarray(v) for k, v in vars(probe).items() if k in _WEIGHTS}
    header = {**(metadata or {}), _KEY: json.dumps(about, default=np.generic.item)}
    write_whole(Path(path), safetensors.numpy.save(weights, header))


def load(path: str | Path) -> Any:
    """Read a probe that `save` wrote.

    Args:
        path: The safetensors file.

    Example:
        >>> probes.save(probes.LogisticProbe().fit(x, y), "probe.safetensors")
        >>> probes.load("probe.safetensors").predict(x[:4])
        array([0, 1, 0, 1])
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = json.loads(file.metadata()[_KEY])
            if about["format"] not in (1, FORMAT):
                raise BridgelensError(
                    f"{path} has format {about['format']!r}, and this bridgelens reads "
                    f"formats up to {FORMAT}. Upgrade bridgelens."
                )
            weights = {name: file.get_tensor(name) for name in {*file.keys()} & {*_WEIGHTS}}
        parts = about["kind"], about["settings"], weights, about["classes"]
        probe = restore(*parts, about.get("positive"))
        probe.site_, probe.pool_ = about.get("site"), about.get("pool")
        probe.thresholds_ = Thresholds((float(k), float(x)) for k, x in about.get("thresholds", ()))
        return probe
    except OSError:
        raise BridgelensError(f"Cannot read {path}. Check the path.") from None
    except (
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        AttributeError,
    ):
        raise BridgelensError(
            f"{path} is damaged, or is not a probe. Give a file that probes.save wrote."
        ) from None


def restore(
    kind: str, settings: Any, weights: dict[str, np.ndarray], classes: Any, positive: Any
) -> Any:
    """A fitted probe from its parts. A ValueError means that they do not fit together."""
    probe = PROBES[kind](**settings)
    width = weights.get("hidden_coef_", weights["coef_"]).shape[-1]
    vars(probe).update(weights, n_features_in_=width)
    if isinstance(probe, RegressionProbe):
        scores, shape = probe.predict(np.zeros((1, width))), ()
    else:
        probe.classes_ = np.array(classes)
        probe.positive_ = positive_class(probe.classes_, positive)
        x = np.zeros((1, 1, width) if isinstance(probe, TokenProbe) else (1, width))
        scores, shape = probe._all_scores(x), probe.classes_.shape
    if scores.shape != (1, *shape) or not np.isfinite(scores).all():
        raise ValueError
    return probe
