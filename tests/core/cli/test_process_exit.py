import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import atexit, sys, threading
from cilcore.cli import entry_point

def main():
    global log
    log = open("log.txt", "w")
    log.write("buffered")
    print("output")
    atexit.register(print, "handler", file=sys.stderr)
    if "thread" in sys.argv:
        threading.Thread(target=lambda: (threading.main_thread().join(), print("joined"))).start()
    sys.exit(int(sys.argv[1]))

entry_point.main = main
try:
    entry_point.run_and_exit()
finally:
    print("teardown")
"""


def run_script(*arguments, stdout=subprocess.PIPE):
    command = [sys.executable, "-E", "-c", SCRIPT, *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)


@pytest.mark.parametrize("status", [0, 2])
def test_exit_runs_handlers_flushes_and_skips_teardown(status):
    result = run_script(str(status))
    assert (result.returncode, result.stdout, result.stderr) == (status, "output\n", "handler\n")
    assert Path("log.txt").read_text() == "buffered"


def test_exit_waits_for_non_daemon_threads():
    assert run_script("0", "thread").stdout.split() == ["output", "teardown", "joined"]


def test_broken_pipe_prints_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    result = run_script("0", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "handler\n")
