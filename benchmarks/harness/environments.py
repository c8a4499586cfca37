"""Where each system runs: a virtual environment for the peers whose needs are not ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.systems import Entry
from tests.judges.jars import jar

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hudilike-bench").expanduser()

_PASSED_ON = ("HOME", "JAVA_HOME", "LANG", "LD_LIBRARY_PATH", "PATH", "TMPDIR")
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "SCARF_NO_ANALYTICS": "true",
}


def python_for(entry: Entry) -> Path:
    """The interpreter that has the system, which is installed on first use."""
    if not entry.requirements:
        return Path(sys.executable)
    if entry.jars and not shutil.which("java", path=_java_folder()):
        raise _lacking(entry, "Java 17")
    folder = CACHE / "environments" / entry.package
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    wanted = "\n".join((sys.version, *entry.requirements, *entry.jars))
    if not installed.exists() or installed.read_text() != wanted:
        jars = [_fetched(entry, artifact) for artifact in entry.jars]
        print(f"Installing {entry.package} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, *entry.requirements], check=True)
        for path in jars:
            shutil.copy(path, next(folder.glob("lib/*/site-packages/pyspark/jars")))
        installed.write_text(wanted)
    return python


def _java_folder() -> Path | None:
    """Spark looks for Java here, or else on the PATH."""
    return Path(home, "bin") if (home := os.environ.get("JAVA_HOME")) else None


def _fetched(entry: Entry, artifact: str) -> Path:
    try:
        return jar(artifact)
    except FileNotFoundError:
        raise _lacking(entry, "Maven") from None


def _lacking(entry: Entry, program: str) -> SystemExit:
    return SystemExit(
        f"{entry.title} needs {program}. Install it, or leave {entry.name} out of --systems."
    )


def worker_variables() -> dict[str, str]:
    """No cloud credentials, telemetry endpoints or tuning variables reach a worker."""
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | _OFFLINE
