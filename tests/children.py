"""Runs the command line in forkserver child processes, with optional fault injection."""

import multiprocessing
import os
import resource
import signal
import sys
import threading

import torch

from cilcore.cli.main import main

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "cilcore.experiments.api",
        "cilcore.inference.trained_model",
        "timm",
        "torch._dynamo",
        "pytest",
    ]
)


def start_child(arguments, inject_fault=None, *fault_arguments):
    """Start a child that calls `inject_fault(*fault_arguments)`, then runs the command line.

    Its stdout and stderr are appended to child.log.
    """
    argv = [*map(str, arguments), "--device", "cpu"]
    child = _context.Process(target=_run_child, args=(argv, inject_fault, fault_arguments))
    child.start()
    return child


def wait_for_exit_status(*arguments):
    child = start_child(*arguments)
    child.join()
    return child.exitcode


def _run_child(argv, inject_fault, fault_arguments):
    sys.argv = ["cilcore", *argv]
    sys.stdout = sys.stderr = open("child.log", "a", buffering=1)  # noqa: SIM115
    os.environ["CILCORE_CACHE"] = ".cache"
    torch.set_num_threads(1)
    if inject_fault:
        inject_fault(*fault_arguments)
    main()


def send_signal_after(seconds, signal_number=signal.SIGKILL):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal_number))
    timer.daemon = True
    timer.start()


def send_signal_before_change(count, signal_number=signal.SIGKILL):
    """Send a signal just before the `count`-th write, rename or removal of a file or directory."""
    remaining = [count]

    def count_change(event, event_arguments):
        is_write = event == "open" and event_arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
            remaining[0] -= 1
            if not remaining[0]:
                os.kill(os.getpid(), signal_number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(count_change)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
