"""Runs benchmarks, and prints a Markdown table for each."""

import argparse
import importlib
from pathlib import Path

from tokenlane.model import hub

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--model", required=True, help="a model folder or a hub id")
parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
arguments = parser.parse_args()
model = Path(arguments.model)
model = model.absolute() if model.exists() else hub.fetch(arguments.model, None)

for name in arguments.names or NAMES:
    print(f"\n{name}\n\n| Work | tokenlane | Peer | Peer's | Ratio |\n{'|---' * 5}|")
    for row in importlib.import_module(f"benchmarks.bench_{name}").run(model):
        print(row.markdown(), flush=True)
