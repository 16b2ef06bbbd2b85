"""Tests of what "Mine or Yours?" (arXiv 2610.33020) predicts, and of what it leaves open."""

from .study import Predictions

__all__ = ["Predictions"]
