"""A clock set to another day, since retention and idempotency keys go by age."""

import os
import sys
import time

_SET_CLOCK = """
import time
time.time_ns = lambda shift={moment_ns} - time.monotonic_ns(): time.monotonic_ns() + shift
"""
COMMAND_LINE = "import runpy; runpy.run_module('hudilike', run_name='__main__')"


def set_clock(moment):
    """Let this process's time run on from a past moment."""
    shift_ns = int(moment.timestamp() * 1e9) - time.monotonic_ns()
    time.time_ns = lambda: time.monotonic_ns() + shift_ns


def python_at(moment_ns, code, *arguments):
    """Return the command for a Python process whose time runs on from that moment."""
    program = _SET_CLOCK.format(moment_ns=moment_ns) + code
    return [sys.executable, "-c", program, *map(os.fspath, arguments)]
