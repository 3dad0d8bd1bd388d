"""Normalizes pixel intensities consistently in training and inference, at any bit depth."""
