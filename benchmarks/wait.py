"""How long the leak command takes, as a share of what an earlier commit takes on the same machine.

Both run at once, on one core each, so that they meet the same load.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(checkout, argv, out):
    command = [sys.executable, "-m", "probes.leak", *argv, "--device", "cpu", "--out", str(out)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, cwd=checkout, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def seconds(process):
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(process.args)} gave status {os.waitstatus_to_exitcode(status)}.")
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the commit to compare with")
    parser.add_argument("--data", type=Path, help="also run gpt2 on the first examples of this file")
    args = parser.parse_args()
    runs = {"SmolLM2-135M-Instruct, the crafted row": ["HuggingFaceTB/SmolLM2-135M-Instruct"]}
    if args.data:
        runs[f"gpt2, {args.data.name}"] = ["openai-community/gpt2", "--data", str(args.data.absolute())]
    print(f"| Run | CPU time | At {args.commit} | Ratio | report.json |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", args.commit, "probes"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for title, argv in runs.items():
            both = start(ROOT, argv, Path(folder, "now")), start(folder, argv, Path(folder, "then"))
            now, then = map(seconds, both)
            size = Path(folder, "now", "report.json").stat().st_size
            print(f"| {title} | {now:.0f} s | {then:.0f} s | {now / then:.2f} | {size / 1e6:.2f} MB |", flush=True)


if __name__ == "__main__":
    main()
