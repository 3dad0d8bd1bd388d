"""Runs the command line as a process, and skips the interpreter's slow teardown of torch."""

import atexit
import contextlib
import gc
import io
import os
import sys
import threading

from cilcore.cli.main import main

_BUFFERED_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def run_and_exit() -> None:
    """Call `main`, run the atexit handlers, flush every open file, and end the process."""
    try:
        main()
    except SystemExit as request:
        if not isinstance(request.code, int | None) or _needs_normal_exit():
            raise
        atexit._run_exitfuncs()
        is_flushed = _flush_files()
        os._exit(request.code or int(not is_flushed))


def _needs_normal_exit() -> bool:
    """Return whether a non-daemon thread is running, or a profiler has yet to write its output."""
    thread_count = sum(not thread.daemon for thread in threading.enumerate())
    return thread_count > 1 or sys.monitoring.get_tool(sys.monitoring.PROFILER_ID) is not None


def _flush_files() -> bool:
    """Flush stdout, stderr and any file that a plugin left open. Return whether all succeeded."""
    # `isinstance` would read `__class__`, which some of torch's deprecated objects warn about.
    files = [item for item in gc.get_objects() if issubclass(type(item), _BUFFERED_FILE_TYPES)]
    is_flushed = True
    for file in files:
        try:
            file.flush()
        except ValueError:  # It is closed or detached.
            continue
        except OSError as error:
            if is_flushed and not isinstance(error, BrokenPipeError):
                with contextlib.suppress(OSError):
                    print(f"error: cannot flush output: {error}", file=sys.stderr, flush=True)
            is_flushed = False
    return is_flushed
