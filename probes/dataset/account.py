"""What was read of a dataset, and what was not."""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: A record names this many files or columns of each kind.
_MOST_NAMES = 100


@dataclass
class Account:
    """Filled in while a dataset is read, so that nothing is left out in silence."""

    name: str = ""
    config: str | None = None
    split: str | None = None
    other_splits: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    #: The same files as they are opened. No record holds these.
    paths: list[Path] = field(default_factory=list)
    #: The files of a folder that were not read.
    files_unread: list[str] = field(default_factory=list)
    #: The columns that were read, in the order they were met.
    columns: dict[str, None] = field(default_factory=dict)
    #: How the data spells each column's name.
    spellings: dict[str, str] = field(default_factory=dict)
    #: The other columns, each with whether it looks like part of an example.
    columns_unread: dict[str, bool] = field(default_factory=dict)
    #: The rows that were kept, by what they were read as.
    formats: Counter[str] = field(default_factory=Counter)
    #: None where the trainer makes the examples.
    examples: int | None = None
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    #: Where the reading may not be what the user expects, and for how many rows. 0 speaks of the whole dataset.
    warnings: Counter[str] = field(default_factory=Counter)
    #: Whether the reading went on to the last row.
    whole: bool = False

    def share_read(self) -> float:
        """Return how much of the local files has been read, by where the open one stands. 0 where that is not known."""
        import psutil

        sizes = {os.path.realpath(path): os.path.getsize(path) for path in self.paths}
        positions = {file.path: getattr(file, "position", 0) for file in psutil.Process().open_files()}
        before = 0
        for path, size in sizes.items():
            if path in positions:
                return (before + positions[path]) / max(sum(sizes.values()), 1)
            before += size
        return 0.0

    def took_split(self, split: str, splits: Collection[str]) -> None:
        self.split = split
        self.other_splits = [other for other in splits if other != split]

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, place)

    def note_read(self, columns: Iterable[str]) -> None:
        self.columns.update(dict.fromkeys(columns))

    def note_unread(self, columns: dict[str, bool]) -> None:
        for name, is_content in columns.items():
            self.columns_unread[name] = is_content or self.columns_unread.get(name, False)

    def warn(self, message: str) -> None:
        """Add a warning about the whole dataset."""
        self.warnings[message] = 0

    def record(self) -> dict[str, Any]:
        """Return one entry of a record's `environment["read"]`."""
        unread = [name for name in self.columns_unread if name not in self.columns]
        content_unread = [name for name in unread if self.columns_unread[name]]
        return {
            "name": self.name,
            "config": self.config,
            "split": self.split,
            "other_splits": self.other_splits[:_MOST_NAMES],
            "files": self.files[:_MOST_NAMES],
            "file_count": len(self.files),
            "files_unread": self.files_unread[:_MOST_NAMES],
            "unread_file_count": len(self.files_unread),
            "columns": list(self.columns)[:_MOST_NAMES],
            "columns_unread": unread[:_MOST_NAMES],
            "content_unread": content_unread[:_MOST_NAMES],
            "formats": dict(self.formats),
            "rows_kept": self.formats.total(),
            "rows_skipped": self.skipped.total(),
            "skipped": [
                {"reason": reason, "rows": rows, "first": self.first_skipped[reason]}
                for reason, rows in self.skipped.items()
            ],
            "examples": self.examples,
            "warnings": [{"message": message, "rows": rows} for message, rows in self.warnings.items()],
            "whole": self.whole,
        }
