"""Parses TOML recipes and overrides into validated, typed configuration."""
