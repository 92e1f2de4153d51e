"""Whole jobs as a notebook runs them: the first run, and a second after editing the function.

Each job and library gets a new kernel. Prints a Markdown table.
"""

import argparse
import ast
import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import Kernel

WORKERS = 4
PAUSE = 10  # Seconds between the set-up cell and the first run, as a user reads or types.

# Each defines `pmap` and the `context` of a DataLoader.
LIBRARIES = {
    "mpnb": f"""
        %load_ext mpnb
        import mpnb
        def pmap(function, items): return mpnb.default_pool({WORKERS}).map(function, items)
        context = mpnb.get_context()
    """,
    "fork": f"""
        import torch.multiprocessing
        context = torch.multiprocessing.get_context("fork")
        def pmap(function, items):
            with context.Pool({WORKERS}) as pool:
                return pool.map(function, items)
    """,
    "joblib": f"""
        import joblib
        from joblib.externals.loky.backend import get_context
        def pmap(function, items):
            return joblib.Parallel({WORKERS})(map(joblib.delayed(function), items))
        context = get_context("loky")
    """,
}
# With more threads, a fork of the notebook would hang in OpenMP.
PRELUDE = "import time, numpy as np, torch\ntorch.set_num_threads(1); torch.manual_seed(0)"


class Job(NamedTuple):
    set_up: str
    define: str  # The edit changes EDIT from 1 to 2.
    run: str  # An expression whose value is a number, the same for each library.


JOBS = {
    "Embeddings, with a transformers model and tokenizer as globals": Job(
        """
        from transformers import AutoModel, AutoTokenizer
        name = "sentence-transformers/all-MiniLM-L6-v2"
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
        texts = [[f"Sentence {i} of batch {j}, about nothing much." for i in range(8)]
                 for j in range(32)]
        """,
        """
        def embed(batch):
            with torch.no_grad():
                states = model(**tokenizer(batch, padding=True, return_tensors="pt"))[0]
            return states.mean(1) * EDIT
        """,
        "torch.cat(pmap(embed, texts)).abs().sum()",
    ),
    "A scikit-learn cross-validation sweep": Job(
        """
        from sklearn.datasets import load_digits
        from sklearn.model_selection import cross_val_score
        from sklearn.tree import DecisionTreeClassifier
        X, y = load_digits(return_X_y=True)
        """,
        """
        def score(depth):
            tree = DecisionTreeClassifier(max_depth=depth, min_samples_leaf=EDIT, random_state=0)
            return cross_val_score(tree, X, y, cv=3).mean()
        """,
        "sum(pmap(score, range(2, 18)))",
    ),
    "Group-bys on a global frame of 2M rows with strings": Job(
        """
        import pandas as pd
        draws = np.random.default_rng(0)
        frame = pd.DataFrame({
            "city": [f"city {i}" for i in draws.integers(0, 1000, 2_000_000)],
            "month": draws.integers(0, 12, 2_000_000),
            "price": draws.random(2_000_000),
        })
        """,
        """
        def dearest(month):
            return frame[frame.month >= month].groupby("city").price.mean().max() * EDIT
        """,
        "sum(pmap(dearest, range(12)))",
    ),
    "A global list of 400,000 dicts": Job(
        'rows = [{"id": i, "name": f"row {i}", "tags": [i % 7]} for i in range(400_000)]',
        """
        def count(tag):
            return EDIT * sum(row["id"] for row in rows if tag in row["tags"])
        """,
        "sum(pmap(count, range(8)))",
    ),
    "200,000 dataclass items, with dict results": Job(
        """
        from dataclasses import dataclass
        @dataclass
        class Order:
            number: int
            price: float
            city: str
        orders = [Order(i, i / 7, f"city {i % 100}") for i in range(200_000)]
        """,
        """
        def invoice(order):
            return {"number": order.number, "total": order.price * EDIT, "to": order.city.upper()}
        """,
        'sum(each["total"] for each in pmap(invoice, orders))',
    ),
    "A torch sweep on a 200 MB global": Job(
        "data = torch.randn(500_000, 100)",
        """
        def fit(lr):
            weight = torch.zeros(100, requires_grad=True)
            optimizer = torch.optim.SGD([weight], lr * EDIT)
            for batch in data.split(5000):
                optimizer.zero_grad()
                (loss := (batch @ weight - batch[:, 0]).square().mean()).backward()
                optimizer.step()
            return loss.item()
        """,
        "sum(pmap(fit, [i / 1000 for i in range(1, 9)]))",
    ),
    "Three DataLoader epochs over a list of a million files": Job(
        'files = [(f"images/{i % 1000}/{i}.jpg", i % 1000) for i in range(1_000_000)]',
        """
        class Images(torch.utils.data.Dataset):
            def __init__(self, files): self.files = files
            def __len__(self): return 2000
            def __getitem__(self, i): return len(self.files[i * 500][0]) * EDIT
        """,
        f"""sum(int(batch.sum()) for _ in range(3) for batch in torch.utils.data.DataLoader(
            Images(files), 100, num_workers={WORKERS}, multiprocessing_context=context))""",
    ),
}


class Measured(NamedTuple):
    first: float
    rerun: float
    answers: list[float]
    peak_mib: int

    @property
    def seconds(self) -> float:
        return self.first + self.rerun


def measure(job: Job, library: str) -> Measured:
    timed = f"began = time.perf_counter()\n(float({job.run}), time.perf_counter() - began)"
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Kernel(folder)) as kernel:
        for source in (LIBRARIES[library], PRELUDE, job.set_up):
            kernel.run(source, timeout=300)
        time.sleep(PAUSE)
        runs = []
        for edit in "12":
            kernel.run(job.define.replace("EDIT", edit))
            runs.append(ast.literal_eval(kernel.run(timed, timeout=300).result))
            time.sleep(PAUSE / 5)
        peak = 0 if library == "joblib" else peak_mib(kernel, timed)
    return Measured(runs[0][1], runs[1][1], [answer for answer, _ in runs], peak)


def peak_mib(kernel: Kernel, source: str) -> int:
    """From a third run, since reading the processes' memory slows them."""
    cell, root, sizes = kernel.start(source), psutil.Process(kernel.pid), [0]

    def sample() -> bool:
        with contextlib.suppress(psutil.Error):
            family = [root, *root.children(recursive=True)]
            sizes.append(sum(each.memory_full_info().pss for each in family))
        return cell.idle

    kernel.wait(sample, 300)
    return max(sizes) >> 20


def ratio(row: dict[str, Measured], peer: str) -> float:
    return row[peer].seconds / row["mpnb"].seconds


def print_report(rows: dict[str, dict[str, Measured]], libraries: list[str]) -> None:
    peers = libraries[1:]
    header = ["Job", *libraries, *(f"Against {peer}" for peer in peers), "MiB: mpnb, fork"]
    lines = [header, ["---"] * len(header)]
    for name, row in rows.items():
        times = [f"{row[each].first:.2f} s, {row[each].rerun:.2f} s" for each in libraries]
        memory = ", ".join(f"{each.peak_mib:,}" for each in row.values() if each.peak_mib)
        lines.append([name, *times, *(f"{ratio(row, peer):.2g}x" for peer in peers), memory])
    means = [statistics.geometric_mean(ratio(row, peer) for row in rows.values()) for peer in peers]
    lines.append(["Geometric mean", *[""] * len(libraries), *(f"**{m:.2g}x**" for m in means), ""])
    print(*(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n")


def plot(rows: dict[str, dict[str, Measured]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for place, (library, colour) in enumerate(
        zip(LIBRARIES, ("#2a7ab9", "#8a8a8a", "#d0702c"), strict=True)
    ):
        seconds = [row[library].seconds for row in rows.values()]
        places = [index + (place - 1) * 0.27 for index in range(len(rows))]
        bars = axes.barh(places, seconds, 0.25, color=colour, label=library)
        axes.bar_label(bars, [f"{each:.1f}" for each in seconds], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xscale="log", xlabel="Seconds for the first run and the rerun")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="jobs whose name has this text")
    parser.add_argument("--peers", nargs="*", default=list(LIBRARIES)[1:])
    parser.add_argument("--plot", help="a PNG file to write")
    parser.add_argument("--json", type=Path, help="a file for the measurements")
    arguments = parser.parse_args()
    libraries = ["mpnb", *arguments.peers]
    rows = {}
    for name, job in JOBS.items():
        if arguments.only.lower() in name.lower():
            print(f"Timing: {name}", file=sys.stderr)
            row = rows[name] = {library: measure(job, library) for library in libraries}
            for each in row.values():
                for ours, theirs in zip(row["mpnb"].answers, each.answers, strict=True):
                    assert abs(ours - theirs) <= 1e-4 * abs(theirs), f"wrong result: {row}"
    print_report(rows, libraries)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows))
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
