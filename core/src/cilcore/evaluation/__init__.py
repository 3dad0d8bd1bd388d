"""Computes metrics, calibrates confidence and builds run results."""
