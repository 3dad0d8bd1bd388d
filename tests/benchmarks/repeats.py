"""Runs a repeated experiment through the command line, resuming any unfinished runs."""

import json
import subprocess
import sys


def run_repeats(arguments, settings, output_directory):
    """Run `cilcore run` with `arguments` and `--set` overrides, and return its summary.json."""
    command = [
        sys.executable,
        "-m",
        "cilcore",
        "run",
        *map(str, arguments),
        "--out",
        output_directory,
    ]
    command += [word for setting in settings for word in ("--set", setting)]
    subprocess.run([*command, "--resume"], check=True, stdout=sys.stderr)
    return json.loads((output_directory / "summary.json").read_text())


def format_summary(summary):
    return f"{summary['mean']:.1f} ± {summary['std']:.1f}"
