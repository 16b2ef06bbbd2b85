"""Audits of latent channels: what arrives, and whose the receiver takes it to be."""

from ..linked.links import Channel, Link
from ..linked.pairs import Pair
from .shipped import CHANNELS
from .study import Audit, Repair

__all__ = ["CHANNELS", "Audit", "Channel", "Link", "Pair", "Repair"]
