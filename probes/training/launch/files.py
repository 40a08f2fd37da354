"""Keeping a rehearsal off the user's files.

A file that was there before is never changed: writing goes to a copy, and deleting is skipped. A new file is really
made, since native code may read it back, and is noted so that the command removes it.
"""

import builtins
import hashlib
import io
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from .imports import ImportHooks, wrap
from .orders import Orders

#: Downloads and compiled kernels are worth keeping.
_CACHES = ("~/.cache", "~/.triton", "/dev", "/proc")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_XET_CACHE",
    "MODELSCOPE_CACHE",
    "TORCH_HOME",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
#: Functions that write from native code, with the place and name of the argument that says where.
_NATIVE_WRITERS = {
    "torch:save": (1, "f"),
    "safetensors.torch:save_file": (1, "filename"),
    "safetensors.numpy:save_file": (1, "filename"),
    "tokenizers:Tokenizer.save": (1, "path"),
    "pyarrow.parquet:write_table": (1, "where"),
}


def _located(path: Any, *, follow: bool = True) -> Path | None:
    """None for what is no path, such as a file descriptor. Deleting and renaming do not follow a link."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    whole = Path(os.fsdecode(path)).absolute()
    return Path(os.path.realpath(whole)) if follow else Path(os.path.realpath(whole.parent), whole.name)


class Files:
    def __init__(self, orders: Orders) -> None:
        self.orders, self._start = orders, Path.cwd()
        #: What the run believes that it has deleted.
        self._gone: set[Path] = set()

    def install(self, hooks: ImportHooks) -> None:
        sys.addaudithook(self._audit)
        wrap(io, "open", self._opening)
        builtins.open = io.open
        wrap(os, "open", self._opening_descriptor)
        wrap(os, "mkdir", self._making_folder)
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            wrap(owner, name, self._deleting)
        for name in ("rename", "replace"):
            wrap(os, name, self._moving)
        for name in ("chmod", "utime", "truncate"):
            wrap(os, name, self._writing(0, "path"))
        for target, argument in _NATIVE_WRITERS.items():
            hooks.wrap(target, self._writing(*argument))

    def _twin(self, kind: str, path: Path) -> Path:
        return self.orders.path(kind, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_free(self, path: Path) -> bool:
        named = [*_CACHES, *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        caches = [Path(os.path.realpath(os.path.expanduser(each))) for each in named]
        roots = [self.orders.path(), *(cache for cache in caches if not self._start.is_relative_to(cache))]
        return any(path.is_relative_to(root) for root in roots)

    def _is_users(self, path: Path | None) -> bool:
        if path is None or not os.path.lexists(path) or self._is_free(path):
            return False
        return not any(self._twin("made", each).exists() for each in (path, *path.parents))

    def _note_if_new(self, path: Path | None) -> None:
        if path is not None and not self._is_free(path) and not self._is_users(path):
            self._twin("made", path).write_bytes(os.fsencode(path))

    def _diverted(self, given: Any, *, writes: bool, keeps: bool = True) -> Any:
        if (path := _located(given)) is None:
            return given
        if (copy := self._twin("copies", path)).exists():
            return str(copy)
        if not writes:
            return given
        if not (self._is_users(path) and path.is_file()):
            self._note_if_new(path)
            return given
        if keeps and not self._is_gone(path):
            shutil.copyfile(path, copy)
        return str(copy)

    def _is_gone(self, path: Path | None) -> bool:
        return path is not None and not self._gone.isdisjoint((path, *path.parents))

    def _opening(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = bool(set(mode) & set("wax+"))
        return original(self._diverted(file, writes=writes, keeps="w" not in mode), mode, *args, **kwargs)

    def _opening_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self._diverted(path, writes=bool(flags & _WRITING))
        return original(path, flags, *args, **kwargs)

    def _writing(self, place: int, name: str) -> Any:
        def write(original: Any, *args: Any, **kwargs: Any) -> Any:
            if name in kwargs:
                return original(*args, **kwargs | {name: self._diverted(kwargs[name], writes=True)})
            return original(*args[:place], self._diverted(args[place], writes=True), *args[place + 1 :], **kwargs)

        return write

    def _making_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not (self._is_gone(_located(path)) and os.path.isdir(path)):
            original(path, *args, **kwargs)

    def _deleting(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        found = _located(path, follow=False)
        if found is not None and kwargs.get("dir_fd") is None and self._is_users(found):
            self._gone.add(found)
            self._twin("copies", found).unlink(missing_ok=True)
        else:
            original(path, *args, **kwargs)

    def _moving(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = _located(src, follow=False), _located(dst, follow=False)
        assert source is not None and target is not None
        if self._is_users(source) or self._is_users(target):
            if source.is_file():
                shutil.copyfile(source, target)
            (shutil.rmtree if source.is_dir() and not source.is_symlink() else os.remove)(source)
            return
        original(src, dst, **kwargs)
        for inner in target.rglob("*") if target.is_dir() and not target.is_symlink() else ():
            self._note_if_new(inner)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Python reports these events whoever causes them, so this also meets what slipped past the wrappers."""
        changed: list[Path | None]
        if event == "open" and args[2] & _WRITING:
            path = _located(args[0])
            changed = [path] if path is not None and (path.is_file() or not path.exists()) else []
        elif event == "os.rename":
            changed = [_located(path, follow=False) for path in args[:2]]
        elif event in ("os.remove", "os.rmdir") and args[1] in (-1, None):
            changed = [_located(args[0], follow=False)]
        elif event in ("os.mkdir", "os.symlink", "os.link"):
            return self._note_if_new(_located(args[0 if event == "os.mkdir" else 1], follow=False))
        else:
            return
        for path in changed:
            if self._is_users(path):
                raise PermissionError(f"probes changes none of your files, and could not keep this from {path}")
            self._note_if_new(path)


def remove_new_files(orders: Orders) -> None:
    """A folder stays if it holds anything that the run did not make."""
    made = [Path(os.fsdecode(note.read_bytes())) for note in orders.path("made").iterdir() if note.stat().st_size]
    for path in sorted(made, reverse=True):
        with suppress(OSError):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
