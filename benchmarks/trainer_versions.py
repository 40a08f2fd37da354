"""Build each pair of TRL and transformers, and reproduce the trainer table under it.

Each pair is installed over this environment, so that torch is shared. Exits with 1 if any cell disagrees.
"""

import argparse
import json
import site
import subprocess
import sys
import venv
from contextlib import redirect_stdout
from pathlib import Path

from fixtures.faults.trainer_table import PAIRS, TABLE, measure

ROOT = Path(__file__).resolve().parent.parent


def build(trl, transformers):
    folder = ROOT / f".venv-trl-{trl}"
    python = str(folder / "bin" / "python")
    if not (folder / "ready").exists():
        venv.create(folder, symlinks=True)
        (next(folder.glob("lib/*/site-packages")) / "base.pth").write_text("\n".join(site.getsitepackages()))
        wanted = [f"trl=={trl}", f"transformers=={transformers}"]
        if transformers.startswith("4."):  # Their newest releases need a newer huggingface_hub.
            wanted += ["peft<0.18", "datasets<4.5", "kernels<0.11"]
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", *wanted], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return python


def column(index):
    with redirect_stdout(sys.stderr):
        return [cells[index] and measure(name, backend)[0] for name, backend, cells in TABLE]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trl", nargs="*", help="the TRL versions to run (default: all four)")
    parser.add_argument("--column", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.column is not None:
        print(json.dumps(column(args.column)))
        return 0
    columns = {}
    for index, pair in enumerate(PAIRS):
        if pair[0] in args.trl or not args.trl:
            command = [build(*pair), "-m", "benchmarks.trainer_versions", "--column", str(index)]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr[-3000:])
            columns[index] = json.loads(done.stdout)
    if not columns:
        parser.error(f"choose from {[trl for trl, _ in PAIRS]}")
    print("| Set-up | Backend |", *(f"TRL {PAIRS[i][0]}, transformers {PAIRS[i][1]} |" for i in columns))
    print("|---" * (len(columns) + 2) + "|")
    wrong = 0
    for row, (name, backend, cells) in enumerate(TABLE):
        wrong += sum(found[row] != cells[index] for index, found in columns.items())
        shown = [(f[row] or "-") + f" (EXPECTED {cells[i]})" * (f[row] != cells[i]) for i, f in columns.items()]
        print("|", " | ".join([name, backend.split("_")[0], *shown]), "|")
    print(f"\n{wrong} cells disagree.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
