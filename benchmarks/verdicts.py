"""Save every verdict that the tests reach, with its finding codes, and compare two such lists.

    scripts/test -p benchmarks.verdicts --verdicts before
    scripts/test -p benchmarks.verdicts --verdicts after
    python -m benchmarks.verdicts before after

Tests assert only part of a result. This shows whether a redesign has moved any other part. A census's report.json may
stand in place of a folder. Results that a test reaches in another process are not seen.
"""

import functools
import json
import os
import sys
from pathlib import Path

import pytest

import probes

CHECKS = ("check", "assert_isolated", "check_collator")


def summary(result):
    return {
        "name": result.name,
        "verdict": result.verdict,
        "codes": sorted(set(result.codes)),
        "not_covered": sorted(result.not_covered),
    }


def pytest_addoption(parser):
    parser.addoption("--verdicts", type=Path, required=True, help="the folder to add the verdicts to")


@pytest.fixture(autouse=True)
def save_verdicts(request):
    results = []

    def recording(check):
        @functools.wraps(check)
        def recorded(*args, **kwargs):
            result = check(*args, **kwargs)
            results.append(result)
            return result

        # A CoverageWarning points at the first frame outside the package, which must still be the test's.
        recorded.__code__ = recorded.__code__.replace(co_filename=probes.__file__)
        return recorded

    build_report = probes.Report.__init__

    @functools.wraps(build_report)
    def recorded_report(report, *args, **kwargs):
        build_report(report, *args, **kwargs)
        results.extend(result for result in report.results if result.measures and result.measures.get("passes"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probes.Report, "__init__", recorded_report)
        for name in CHECKS:
            patch.setitem(vars(probes), name, recording(getattr(probes, name)))
        yield

    distinct = {json.dumps(summary(result)) for result in results}
    if distinct:
        folder = request.config.getoption("--verdicts")
        folder.mkdir(parents=True, exist_ok=True)
        entry = {"test": f"{request.path.name}::{request.node.name}", "results": sorted(distinct)}
        with open(folder / f"{os.getpid()}.jsonl", "a") as file:
            print(json.dumps(entry), file=file)


def read(path):
    """The results by test, or by name for a record."""
    if path.is_file():
        report = probes.Report.from_dict(probes.read_record(path))
        return {result.name: [json.dumps(summary(result))] for result in report}
    files = sorted(path.glob("*.jsonl"), key=os.path.getmtime)
    entries = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return {entry["test"]: entry["results"] for entry in entries}


def main(before_path, after_path):
    before = read(Path(before_path))
    after = read(Path(after_path))
    shared = sorted(before.keys() & after.keys())
    moved = [test for test in shared if before[test] != after[test]]
    for test in moved:
        print(test)
        for result in sorted(set(before[test]) - set(after[test])):
            print("  -", result)
        for result in sorted(set(after[test]) - set(before[test])):
            print("  +", result)
    print(f"{len(moved)} of {len(shared)} moved.")
    print(f"{len(before) - len(shared)} are only in the first, and {len(after) - len(shared)} only in the second.")
    return 1 if moved else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
