"""Warm workloads, beside mpnb's peers in one run. Prints a Markdown table."""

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
    ours = [name for name in OURS[1:] if any(name in row for row in rows.values())]
    print_table(
        ["Workload", "mpnb", "Fastest peer", "Its time", "Ratio", *ours],
        [
            [
                name + " *" * bool(row["mpnb"]["target"]),
                with_spread(row["mpnb"]),
                best_peer(row)["library"],
                with_spread(best_peer(row)),
                f"**{ratio(row):.2g}x**",
                *(f"{ratio(row, each):.2g}x" if each in row else "" for each in ours),
            ]
            for name, row in rows.items()
        ],
    )
    targeted = [ratio(row) for row in rows.values() if row["mpnb"]["target"]]
    if targeted:
        mean = statistics.geometric_mean(targeted)
        print(f"Geometric mean of the {len(targeted)} workloads marked *: {mean:.1f}x\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="workloads whose name has this text")
    parser.add_argument("--libraries", nargs="+", default=[*OURS, *PEERS])
    parser.add_argument("--repeats", type=int, default=21)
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


if __name__ == "__main__":
    main()
