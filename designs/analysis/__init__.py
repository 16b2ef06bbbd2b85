"""Measures, gates, contrasts and verdict rules as data, and the estimates and reports from them."""
