"""Executes runs: single, repeated and swept."""
