"""The ownership study of "Mine or Yours?" (arXiv 2610.33020): whose memory does a copy claim?"""

from .study import Ownership

__all__ = ["Ownership"]
