"""Keeping a rehearsal off the user's files.

A file that was there before is never changed: writing goes to a copy, and deleting only hides it. A new file is really
made, since native code may read it back, and is noted so that the command removes it.
"""

import builtins
import hashlib
import io
import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from .deleted import Deleted, is_on_disk
from .imports import ImportHooks, wrap
from .orders import Orders

#: Downloads and compiled kernels are worth keeping.
_CACHES = ("~/.cache", "~/.triton", "/dev", "/proc")
#: The variables that name caches, and the folders under each that are one. Beside those, a user may keep anything.
_CACHE_VARIABLES = {
    "XDG_CACHE_HOME": ("huggingface", "torch", "modelscope"),
    "HF_HOME": ("hub", "datasets", "xet", "modules", "assets"),
    "TORCH_HOME": ("hub",),
    "MODELSCOPE_CACHE": ("hub", "models", "datasets"),
    **dict.fromkeys(("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"), ("",)),
    **dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), ("",)),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
#: Functions that write from native code, with the place and name of the argument that says where.
_NATIVE_WRITERS = {
    "torch:save": (1, "f"),
    "safetensors.torch:save_file": (1, "filename"),
    "safetensors.numpy:save_file": (1, "filename"),
    "tokenizers:Tokenizer.save": (1, "path"),
    "pyarrow.parquet:write_table": (1, "where"),
    "pandas:DataFrame.to_parquet": (1, "path"),
}
_NATIVE_READERS = {
    "pyarrow:memory_map": (0, "path"),
    "pyarrow.parquet:read_table": (0, "source"),
    "pandas:read_parquet": (0, "path"),
    "safetensors.torch:load_file": (0, "filename"),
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
        self._deleted = Deleted(orders, self._is_users, lambda path: self._twin("copies", path))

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
        wrap(os, "link", self._linking)
        for name in ("chmod", "utime", "truncate"):
            wrap(os, name, self._changing)
        self._deleted.install()
        for target, argument in _NATIVE_READERS.items():
            hooks.wrap(target, self._writing(*argument, writes=False))
        for target, argument in _NATIVE_WRITERS.items():
            hooks.wrap(target, self._writing(*argument))

    def _twin(self, kind: str, path: Path) -> Path:
        return self.orders.path(kind, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_free(self, path: Path) -> bool:
        given = {name: os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)}
        named = [*_CACHES, *(os.path.join(given[name], each) for name in given for each in _CACHE_VARIABLES[name])]
        caches = [Path(os.path.realpath(os.path.expanduser(each))) for each in named]
        roots = [self.orders.path(), *(cache for cache in caches if not self._start.is_relative_to(cache))]
        return any(path.is_relative_to(root) for root in roots)

    def _is_users(self, path: Path | None) -> bool:
        if path is None or not is_on_disk(path) or self._is_free(path):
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
            self._deleted.refuse_if_hidden(given)
            return given
        if not self._is_users(path) or not is_on_disk(path, stat.S_ISREG):
            self._note_if_new(path)
            return given
        if keeps and not self._deleted.hides(path):
            shutil.copyfile(path, copy)
        return str(copy)

    def _opening(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = bool(set(mode) & set("wax+"))
        return original(self._diverted(file, writes=writes, keeps="w" not in mode), mode, *args, **kwargs)

    def _opening_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self._diverted(path, writes=bool(flags & _WRITING))
        return original(path, flags, *args, **kwargs)

    def _writing(self, place: int, name: str, *, writes: bool = True) -> Any:
        def write(original: Any, *args: Any, **kwargs: Any) -> Any:
            if name in kwargs:
                return original(*args, **kwargs | {name: self._diverted(kwargs[name], writes=writes)})
            if place >= len(args):
                return original(*args, **kwargs)
            return original(*args[:place], self._diverted(args[place], writes=writes), *args[place + 1 :], **kwargs)

        return write

    def _changing(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """A folder of the user's keeps its mode and its times."""
        if not (self._is_users(_located(path)) and os.path.isdir(path)):
            original(self._diverted(path, writes=True), *args, **kwargs)

    def _linking(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """Writing to a hard link would change the original."""
        if self._is_users(_located(src)):
            shutil.copyfile(src, dst)
        else:
            original(src, dst, **kwargs)

    def _making_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._deleted.remake(_located(path)):
            original(path, *args, **kwargs)

    def _deleting(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        found = _located(path, follow=False)
        if found is None or kwargs.get("dir_fd") is not None or not self._is_users(found):
            return original(path, *args, **kwargs)
        is_folder = is_on_disk(found, stat.S_ISDIR) and not self._deleted.hides(found)
        for inner in list(found.iterdir()) if is_folder else ():  # The run may have put files of its own there.
            (shutil.rmtree if inner.is_dir() and not inner.is_symlink() else os.remove)(inner)
        self._twin("copies", found).unlink(missing_ok=True)
        self._deleted.add(found)

    def _moving(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = _located(src, follow=False), _located(dst, follow=False)
        assert source is not None and target is not None
        if self._is_users(source) or self._is_users(target):
            is_folder = source.is_dir() and not source.is_symlink()
            if is_folder:
                self._copy_folder(source, target)
            elif source.is_file():
                shutil.copyfile(source, target)
            (shutil.rmtree if is_folder else os.remove)(source)
            return
        original(src, dst, **kwargs)
        for inner in target.rglob("*") if target.is_dir() and not target.is_symlink() else ():
            self._note_if_new(inner)

    def _copy_folder(self, source: Path, target: Path) -> None:
        """A folder of the user's may hold checkpoints, so its files are linked and not copied."""
        copy = os.symlink if self._is_users(source) and not self._is_users(target) else shutil.copyfile
        shutil.copytree(source, target, copy_function=copy, dirs_exist_ok=True, ignore_dangling_symlinks=True)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Python reports these events whoever causes them, so this also meets what slipped past the wrappers."""
        changed: list[Path | None]
        if event == "open" and args[2] & _WRITING:
            path = _located(args[0])
            changed = [path] if path is not None and (is_on_disk(path, stat.S_ISREG) or not is_on_disk(path)) else []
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
