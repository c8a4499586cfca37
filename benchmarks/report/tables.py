"""Results as Markdown tables."""

from collections.abc import Iterable, Sequence

from benchmarks.harness.results import Result, Results
from benchmarks.systems import OURS, SYSTEMS


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], rule: str = "") -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, rule or "|---|" + "--:|" * (len(header) - 1))
    return "\n".join(lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(result: Result, work: str, system: str) -> str:
    if cap_s := result.capped.get(work, {}).get(system):
        return f"over {cap_s:g} s"
    if (value := result.medians(work).get(system)) is None:
        return ""
    if work in result.units:
        return f"{number(value)} {result.units[work]}".strip()
    return f"{number(value * 1000)} ms"


def by_system(results: Sequence[Result]) -> str:
    """A row for each work, and a column for each system."""
    works = [(result, work) for result in results for work in result.samples]
    systems = [name for name in SYSTEMS if any(cell(*work, name) for work in works)]
    return markdown(
        ["Work", *(SYSTEMS[name].title for name in systems)],
        (
            [work.replace(" @ ", ", "), *(cell(result, work, name) for name in systems)]
            for result, work in works
        ),
    )


def by_size(result: Result) -> str:
    """Our works at two sizes, side by side."""
    pairs = [work.split(" @ ") for work in result.samples]
    works, sizes = (list(dict.fromkeys(names)) for names in zip(*pairs, strict=True))

    def row(work: str) -> list[str]:
        names = [f"{work} @ {size}" for size in sizes]
        small, large = (result.medians(name)[OURS] for name in names)
        ratio = f"{large / small:.2f}" if small else ""
        return [work, *(cell(result, name, OURS) for name in names), ratio]

    return markdown(["Work", *sizes, "Ratio"], map(row, works))


def against(result: Result, system: str) -> str:
    """Our works beside one other system's, with their time over ours."""

    def row(work: str) -> list[str]:
        medians = result.medians(work)
        times = (cell(result, work, name) for name in (OURS, system))
        return [work, *times, number(medians[system] / medians[OURS])]

    header = ["Work", SYSTEMS[OURS].title, SYSTEMS[system].title, "Ratio"]
    return markdown(header, map(row, result.samples))


def machines(results: Results) -> str:
    workloads: dict[str, list[str]] = {}
    for name, result in results.items():
        workloads.setdefault(result.machine, []).append(name)
    lines = []
    for machine, names in workloads.items():
        versions = sorted({version for name in names for version in results[name].versions})
        which = f" ({', '.join(names)})" if len(workloads) > 1 else ""
        systems = ", ".join(version for version in versions if version not in machine)
        lines.append(f"- Machine{which}: {machine}\n- Systems: {systems}")
    return "\n".join(lines)
