"""Turns data sources into tasks and a test set: scanning, decoding, grouping and splitting."""
