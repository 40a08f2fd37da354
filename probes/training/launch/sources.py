"""Reading the files that a command named as the run's source."""

import os
import sys
from typing import Any

from .config import LaunchConfig


def read_sources(config: LaunchConfig) -> tuple[dict[str, list[Any]], list[dict[str, Any]]]:
    """Return the rows by phase, and an account of reading each. A real run writes no record, so it prints those."""
    from ...dataset.source import Source
    from ...dataset.trainer_rows import trainer_rows
    from ...report.reading_notes import read_notes

    sources = {phase: Source(**arguments) for phase, arguments in config.sources.items()}
    rows = {phase: trainer_rows(source) for phase, source in sources.items()}
    accounts = [source.account.record() | {"phase": phase} for phase, source in sources.items()]
    if config.scratch is None and not int(os.environ.get("RANK", 0)):
        for note in read_notes(accounts):
            print(f"probes: {note}", file=sys.stderr, flush=True)
    return rows, accounts
