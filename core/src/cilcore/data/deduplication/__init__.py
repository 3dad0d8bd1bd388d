"""Deduplicates images: finds exact duplicates, near duplicates and overlapping frames."""
