"""Which workloads there are, and running some of them."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial

from benchmarks.harness.results import Results
from benchmarks.harness.run import Run
from benchmarks.workloads import files, life, merge, refresh, scale, spark

_SEPARATE: dict[str, Callable[[Run], None]] = {
    "month": partial(life.variant, name="month", by_month=True),
    "uuid": partial(life.variant, name="uuid", uuid_key=True),
    "uuid-month": partial(life.variant, name="uuid-month", uuid_key=True, by_month=True),
    "scale": scale.measure,
    "refresh": refresh.measure,
    "merge": merge.measure,
    "files": files.measure,
    "spark": spark.measure,
}
WORKLOADS = (*life.CORE, *_SEPARATE)


def measure(run: Run, wanted: Collection[str]) -> Iterator[Results]:
    """Yield results as their workloads end, so that a later failure loses none."""
    core = [name for name in life.CORE if name in wanted]
    parts = {", ".join(core): partial(life.core, wanted=core)} if core else {}
    parts |= {name: part for name, part in _SEPARATE.items() if name in wanted}
    for names, part in parts.items():
        start = time.monotonic()
        part(run)
        results = run.finish()
        print(f"{names}: {time.monotonic() - start:.0f} s", file=sys.stderr)
        yield {name: found for name, found in results.items() if name in wanted and found.samples}
