"""The wall time and peak memory of whole commands at the sizes that users bring."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(title, folder, command, *argv):
    started = time.perf_counter()
    argv = [sys.executable, "-m", f"probes.{command}", *map(str, argv), "--out", folder]
    _, status, usage = os.wait4(subprocess.Popen(argv, stdout=sys.stderr).pid, 0)
    seconds, page = time.perf_counter() - started, Path(folder, "report.html").stat().st_size
    code = os.waitstatus_to_exitcode(status)
    print(
        f"| {title} | {seconds:.0f} s | {usage.ru_maxrss / 2**20:.1f} GiB | {page / 1e6:.1f} MB | {code} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["data", "context"])
    parser.add_argument("--mode", default="position-ids", help="for `context`")
    args = parser.parse_args()
    print("| Run | Time | Peak memory | report.html | Exit |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "context":
            for flags in (["--length", "4096"], ["--length", "16384", "--tiny"]):
                flags += ["--mode", args.mode]
                run(f"SmolLM2-135M `{' '.join(flags)}`", folder, "leak", MODEL, *flags)
            return
        draw, words = random.Random(0), __doc__.split()
        for count in (100_000, 1_000_000):
            with open(path := Path(folder, "data.jsonl"), "w") as file:
                for _ in range(count):
                    print(json.dumps({"text": " ".join(draw.choices(words, k=draw.randint(5, 100)))}), file=file)
            run(f"{count:,} examples", folder, "data", MODEL, "--data", path, "--length", 512)


if __name__ == "__main__":
    main()
