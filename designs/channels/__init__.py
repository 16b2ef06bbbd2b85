"""Audits of latent channels: what arrives, and whose the receiver takes it to be."""

from .audit import Audit
from .channel import Channel, Pair
from .conditions import CHANNELS
from .link import Link
from .repair import Repair

__all__ = ["CHANNELS", "Audit", "Channel", "Link", "Pair", "Repair"]
