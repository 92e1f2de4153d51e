"""mpnb beside its peers, in one run: `make bench`. Prints Markdown tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

WORKLOADS = Path(__file__).with_name("workloads.py")
OURS = ["mpnb", "mpnb in a kernel", "mpnb magics"]
PEERS = ["torch fork", "torch forkserver", "loky", "joblib", "mpire"]
# Not as torch is used: with `torch._dynamo` preloaded, DDP hangs at exit without a workaround.
TUNED = "torch with dynamo"

Row = dict[str, dict[str, Any]]  # One workload's results, by library.


def run_library(name: str, chosen: str, repeats: int, report: Path) -> None:
    if name not in OURS[1:]:
        command = [sys.executable, str(WORKLOADS), name, chosen, str(repeats), str(report)]
        subprocess.run(command, check=True, timeout=1800, stdout=sys.stderr)
        return
    from tests.support import Kernel

    kernel = Kernel(report.parent)
    try:
        kernel.run("%load_ext mpnb")
        kernel.run(WORKLOADS.read_text())
        kernel.run(f"measure({name!r}, {chosen!r}, {repeats}, {str(report)!r})", timeout=1800)
    finally:
        kernel.close()


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def with_spread(result: dict[str, Any]) -> str:
    low, high = result["range"]
    return f"{duration(result['median'])} ±{(high - low) / 2 / result['median']:.0%}"


def best_peer(row: Row) -> dict[str, Any]:
    return min((row[name] for name in PEERS if name in row), key=lambda each: each["median"])


def ratio(row: Row, name: str = "mpnb") -> float:
    return float(best_peer(row)["median"] / row[name]["median"])


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|")
    print()


def print_report(rows: dict[str, Row]) -> None:
    print_table(
        ["Workload", "mpnb", "Fastest peer", "Its time", "Ratio", "Target", "Kernel", "Magics"],
        [
            [
                name,
                with_spread(row["mpnb"]),
                best_peer(row)["library"],
                with_spread(best_peer(row)),
                f"**{ratio(row):.1f}x**",
                f"{row['mpnb']['target']}x" if row["mpnb"]["target"] else "",
                *(f"{ratio(row, ours):.1f}x" if ours in row else "" for ours in OURS[1:]),
            ]
            for name, row in rows.items()
        ],
    )
    targeted = [ratio(row) for row in rows.values() if row["mpnb"]["target"]]
    if targeted:
        mean = statistics.geometric_mean(targeted)
        print(f"Geometric mean of the {len(targeted)} workloads with a target: {mean:.1f}x\n")
    for name, row in rows.items():
        if TUNED in row:
            tuned = row[TUNED]["median"]
            print(f"{name}, {TUNED}: {duration(tuned)}, {tuned / row['mpnb']['median']:.1f}x\n")
    libraries = ["mpnb", *PEERS]
    print_table(
        ["Warm (first call)", *libraries],
        [
            [name]
            + [
                f"{duration(row[each]['median'])} ({duration(row[each]['first'])})"
                if each in row
                else ""
                for each in libraries
            ]
            for name, row in rows.items()
        ],
    )


def plot(rows: dict[str, Row], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.27 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio(row) for row in rows.values()]
    colours = ["#2a7ab9" if each >= 1 else "#d0702c" for each in ratios]
    bars = axes.barh(list(rows), [each - 1 for each in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{each:.1f}x" for each in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="mpnb's speed over the fastest peer's")
    axes.set_xlim(min(*ratios, 1) / 2.5, max(ratios) * 3)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.margins(y=0.01)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="workloads whose name has this text")
    parser.add_argument("--libraries", nargs="+", default=[*OURS, *PEERS, TUNED])
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--plot", help="a PNG file to write")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.jsonl")
        for name in arguments.libraries:
            print(f"Timing {name}", file=sys.stderr)
            run_library(name, arguments.only, arguments.repeats, report)
        for line in map(json.loads, report.read_text().splitlines()):
            rows.setdefault(line["workload"], {})[line["library"]] = line
    print_report(rows)
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
