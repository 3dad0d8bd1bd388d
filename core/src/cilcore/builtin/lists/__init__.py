"""Parsers for the files that list images with their labels, splits and groups."""
