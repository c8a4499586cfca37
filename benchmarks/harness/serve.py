"""A worker's main loop: run each step that arrives on stdin, and reply on stdout."""

import os
import pickle
import sys
import traceback
from importlib import import_module
from importlib.metadata import version

import pyarrow as pa

from benchmarks.harness.subject import Subject
from benchmarks.systems import SYSTEMS


def serve(name: str) -> None:
    # Whatever a library prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def reply(error: str | None, result: object) -> None:
        pickle.dump((error, result), replies)
        replies.flush()

    entry = SYSTEMS[name]
    module, adapter = entry.adapter.split(":")
    system = getattr(import_module(f"benchmarks.systems.{module}"), adapter)
    subject = Subject(system)
    # pyarrow imports these on first use: pandas, if it is installed, and its query engine.
    pa.array([0])
    import_module("pyarrow.acero")
    jars = (" ".join(artifact.split(":")[1:]) for artifact in entry.jars)
    reply(
        None, ", ".join([f"{entry.package} {version(entry.package)}", *jars, *system.libraries()])
    )
    while sys.stdin.buffer.peek(1):
        step, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply(None, step(subject, *arguments))
        except Exception:
            reply(traceback.format_exc(), None)


if __name__ == "__main__":
    serve(sys.argv[1])
