"""Reads and writes saved models and run directories, as a single process."""
