"""The study's settings."""

from __future__ import annotations

import operator
from typing import Annotated

from pydantic import Field

from ..analysis.measured import MeasuredStudy
from ..linked.config import Limits
from ..settings import Count, Share, Strength


class LocalizeConfig(MeasuredStudy):
    """The settings of `Localize`.

    Attributes:
        weight: Of the partner's memory.
        bands: Runs of consecutive layers, as equal as the depth allows.
        head_share: How many of the best band's heads are chosen: at least one, and never all.
        search: Episodes to choose bands on, and as many others for heads. A smaller run has its own
            size.
        left_out: Whether to try the link without each part, as well as each part alone.
        report_tokens: The length of an open report.
        ranked: How many heads to cut, of all layers' heads ranked by the gradient of claiming in
            their weights. With 0 there is no ranking, and the setting is no part of a run's hash.
        limits: The thresholds of the validity gates.
    """

    reads_replies = True

    weight: Strength = 2.0
    bands: Annotated[Count, Field(ge=2)] = 4
    head_share: Annotated[Share, Field(lt=1)] = 1 / 3
    search: Annotated[Count, Field(ge=4)] = 24
    left_out: bool = True
    report_tokens: Count = 24
    ranked: Annotated[int, Field(ge=0, strict=True, exclude_if=operator.not_)] = 0
    limits: Limits = Limits()
