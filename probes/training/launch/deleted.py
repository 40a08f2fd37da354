"""Hiding from a rehearsal the user's files that it believes it has deleted.

A script that clears a cache, and rebuilds it if it is missing, must not go on with the old one.
"""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .imports import wrap
from .orders import Orders

_lstat = os.lstat


def is_on_disk(path: Path, kind: Callable[[int], bool] = lambda mode: True) -> bool:
    """Whether it is really there, hidden or not."""
    try:
        return kind(_lstat(path).st_mode)
    except (OSError, ValueError):
        return False


class Deleted:
    def __init__(self, orders: Orders, is_users: Callable[[Path], bool], copy_of: Callable[[Path], Path]) -> None:
        self._is_users, self._copy_of = is_users, copy_of
        #: Processes that start later read what was deleted, and made again, from here.
        self._journal = orders.path("deleted")
        self._gone: set[Path] = set()
        self._busy = threading.local()
        for line in self._journal.read_bytes().split(b"\0")[:-1] if self._journal.exists() else ():
            (self._gone.add if line[:1] == b"-" else self._gone.discard)(Path(os.fsdecode(line[1:])))

    def install(self) -> None:
        for name, replacement in (("stat", self._stat), ("lstat", self._stat), ("listdir", self._listdir)):
            self._wrap(name, replacement)
        self._wrap("scandir", self._scandir)

    def _wrap(self, name: str, replacement: Any) -> None:
        original = getattr(os, name)
        wrap(os, name, replacement)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in functions:
                functions.add(getattr(os, name))

    def add(self, path: Path) -> None:
        self._gone.add(path)
        self._note(b"-", path)

    def remake(self, folder: Path | None) -> bool:
        """Show a hidden folder again. What it held stays hidden."""
        if folder is None or not self.hides(folder):
            return False
        self._gone.discard(folder)
        self._note(b"+", folder)
        return True

    def _note(self, sign: bytes, path: Path) -> None:
        with self._journal.open("ab") as journal:
            journal.write(sign + os.fsencode(path) + b"\0")

    def hides(self, given: Any) -> bool:
        if not self._gone or not isinstance(given, str | bytes | os.PathLike) or getattr(self._busy, "on", False):
            return False
        try:
            self._busy.on = True  # Resolving a path asks for its status again.
            whole = Path(os.fsdecode(given)).absolute()
            path = Path(os.path.realpath(whole.parent), whole.name)
            return path in self._gone and self._is_users(path) and not is_on_disk(self._copy_of(path))
        finally:
            self._busy.on = False

    def refuse_if_hidden(self, path: Any) -> None:
        if self.hides(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))

    def _stat(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            self.refuse_if_hidden(path)
        return original(path, *args, **kwargs)

    def _listdir(self, original: Any, path: Any = ".") -> list[Any]:
        self.refuse_if_hidden(path)
        if not self._gone or not isinstance(path, str | bytes | os.PathLike):
            return original(path)
        return [name for name in original(path) if not self.hides(os.path.join(path, name))]

    def _scandir(self, original: Any, path: Any = ".") -> Any:
        self.refuse_if_hidden(path)
        if not self._gone or not isinstance(path, str | bytes | os.PathLike):
            return original(path)
        with original(path) as entries:
            return _Entries([entry for entry in entries if not self.hides(entry.path)])


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
