"""Holds a working component of each kind, which `cilcore new-plugin` copies."""
