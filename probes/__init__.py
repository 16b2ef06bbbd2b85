"""Probes with control tasks."""
