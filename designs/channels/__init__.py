"""Audits of latent channels: what arrives, and whose the receiver takes it to be."""

from ..linked.pairs import Pair
from .channel import Channel
from .link import Link
from .naming import CHANNELS
from .repair import Repair
from .study import Audit

__all__ = ["CHANNELS", "Audit", "Channel", "Link", "Pair", "Repair"]
