"""Examines data sets, and generates recipes for them."""
