"""The command-line interface. Only the commands that need torch import it."""
