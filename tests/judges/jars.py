"""Java libraries for the engines, which Maven fetches once into a cache folder."""

import os
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hudilike-ci"


def maven(*arguments, **options):
    done = subprocess.run(["mvn", "-B", "-q", *arguments], capture_output=True, **options)
    if done.returncode:
        raise RuntimeError(f"Maven failed:\n{done.stdout.decode()}{done.stderr.decode()}")


def jar(artifact):
    """Return the jar of `group:name:version`, fetching it if it is not in the cache."""
    _, name, version = artifact.split(":")
    path = CACHE / "jars" / f"{name}-{version}.jar"
    if not path.exists():
        # The jar takes its name only when it is whole, since tests may fetch it side by side.
        staging = CACHE / "jars" / f"fetching-{os.getpid()}"
        staging.mkdir(parents=True, exist_ok=True)
        maven("dependency:copy", f"-Dartifact={artifact}", "-DoutputDirectory=.", cwd=staging)
        (staging / path.name).replace(path)
        staging.rmdir()
    return path
