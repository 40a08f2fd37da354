"""Sending a process's own file functions through `Files`.

Where the kernel holds the calls that change files, only looking at files is left to do here.
"""

import builtins
import fcntl
import glob
import io
import os
import pathlib
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from .config import LaunchConfig
from .files import CACHE_VARIABLES, WRITING, ChangeRefused, Files
from .imports import ImportHooks, wrap

_READ = os.O_RDONLY
_UPDATE = os.O_RDWR | os.O_CREAT
_REWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
#: Native code that opens a file: the place and name of its path, and the flags, or the default of a mode that follows.
_NATIVE: dict[str, tuple[int, str, int | str]] = {
    "torch:save": (1, "f", _REWRITE),
    "safetensors.torch:save_file": (1, "filename", _REWRITE),
    "safetensors.numpy:save_file": (1, "filename", _REWRITE),
    "safetensors.torch:load_file": (0, "filename", _READ),
    "tokenizers:Tokenizer.save": (1, "path", _REWRITE),
    "h5py:File.__init__": (1, "name", "r"),
    "pyarrow:OSFile": (0, "path", "r"),
    "pyarrow:memory_map": (0, "path", "r"),
    "pyarrow:create_memory_map": (0, "path", _REWRITE),
    "pyarrow:output_stream": (0, "source", _REWRITE),
    "pyarrow.csv:CSVWriter": (0, "sink", _REWRITE),
    "pyarrow.csv:write_csv": (1, "output_file", _REWRITE),
    "pyarrow.feather:write_feather": (1, "dest", _REWRITE),
    "pyarrow.ipc:RecordBatchFileWriter.__init__": (1, "sink", _REWRITE),
    "pyarrow.ipc:RecordBatchStreamWriter.__init__": (1, "sink", _REWRITE),
    "pyarrow.parquet:ParquetWriter.__init__": (1, "where", _REWRITE),
    "pyarrow.parquet:ParquetFile.__init__": (1, "source", _READ),
    "pyarrow.parquet:read_table": (0, "source", _READ),
}
for _format in ("parquet", "csv", "ipc", "ndjson"):
    _NATIVE[f"polars:DataFrame.write_{_format}"] = (1, "file", _REWRITE)
    _NATIVE[f"polars:LazyFrame.sink_{_format}"] = (1, "path", _REWRITE)
    _NATIVE[f"polars:read_{_format}"] = (0, "source", _READ)
    _NATIVE[f"polars:scan_{_format}"] = (0, "source", _READ)
#: Native code that chooses the names of its files in a folder.
_NATIVE_IN_FOLDER = {"pyarrow.dataset:write_dataset": (1, "base_dir"), "tokenizers.models:Model.save": (1, "folder")}


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and os.fspath(value) not in ("", b"")


def _whole(path: Any, dir_fd: int | None = None) -> str:
    if isinstance(path, int):
        return _whole(os.curdir, path)
    if dir_fd is None:
        return os.fsdecode(path)
    if sys.platform == "darwin":
        folder = os.fsdecode(fcntl.fcntl(dir_fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        folder = f"/proc/self/fd/{dir_fd}"
    return os.path.join(folder, os.fsdecode(path))


def _flags(mode: str) -> int:
    if "w" in mode and "-" not in mode:
        return _REWRITE
    if "x" in mode or "-" in mode:
        return _UPDATE | os.O_EXCL
    return _UPDATE if "a" in mode or "+" in mode else _READ


class Diversion:
    def __init__(self, orders: LaunchConfig) -> None:
        self._orders = orders
        self._files = Files(orders)
        self._thread = threading.local()

    def install(self, hooks: ImportHooks) -> None:
        for variable in CACHE_VARIABLES.keys() & os.environ.keys():
            self._note_cache("os.putenv", (variable, os.environ[variable]))
        sys.addaudithook(self._note_cache)
        for name in ("stat", "lstat", "access"):
            self._wrap(os, name, partial(self._looking, name != "lstat"))
        self._wrap(os, "listdir", self._listdir)
        self._wrap(os, "scandir", self._scandir)
        hooks.wrap("sqlite3.dbapi2:connect", self._connecting)
        if not self._orders.is_enforced():
            self._divert_changes(hooks)

    def changed_unseen(self) -> list[str]:
        """The files that the run has changed, and of which native code may have read the old content."""
        with self._on_disk() as files:
            return [] if self._orders.is_enforced() else list(files.changed())

    def _divert_changes(self, hooks: ImportHooks) -> None:
        sys.addaudithook(self._audit)
        self._wrap(io, "open", partial(self._opening, 0, "file", "r"))
        builtins.open = io.open
        self._wrap(os, "open", self._opening_descriptor)
        self._wrap(os, "truncate", partial(self._opening, 0, "path", os.O_WRONLY))
        self._wrap(os, "mkdir", self._making_folder)
        self._wrap(os, "symlink", self._making_symlink)
        files = self._files
        for name, change in (("remove", files.remove), ("unlink", files.remove), ("rmdir", files.remove_folder)):
            self._wrap(os, name, partial(self._removing, change))
        for name, transfer in (("rename", files.move), ("replace", files.move), ("link", files.make_hard_link)):
            self._wrap(os, name, partial(self._transferring, transfer))
        for name in ("chmod", "chown", "utime"):
            self._wrap(os, name, self._changing_metadata)
        for target, argument in _NATIVE.items():
            hooks.wrap(target, partial(self._opening, *argument))
        for target, folder in _NATIVE_IN_FOLDER.items():
            hooks.wrap(target, partial(self._filling, *folder))

    def _wrap(self, module: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Wrap a function of the standard library, also where a class there has bound it at import."""

        def unless_ours(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._is_ours() else wrapper(original, *args, **kwargs)

        original = getattr(module, name)
        wrap(module, name, unless_ours)
        wrapped = getattr(module, name)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in functions:
                functions.add(wrapped)
        for holder in (*vars(pathlib).values(), *vars(glob).values()):
            for key in list(vars(holder)) if isinstance(holder, type) else ():
                if getattr(holder, key, None) is original:
                    setattr(holder, key, staticmethod(wrapped))

    def _is_ours(self) -> bool:
        return getattr(self._thread, "is_ours", False)

    @contextmanager
    def _on_disk(self) -> Iterator[Files]:
        """Within this, the calling thread has the real functions."""
        was_ours = self._is_ours()
        self._thread.is_ours = True
        try:
            yield self._files
        except ChangeRefused as refusal:
            self._orders.end(error=str(refusal))
        finally:
            self._thread.is_ours = was_ours

    def _note_cache(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.putenv" and os.fsdecode(args[0]) in CACHE_VARIABLES and args[1]:
            with self._on_disk() as files:
                files.note_cache(*map(os.fsdecode, args))

    def _looking(self, follow: bool, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_path(path) or not self._files.any_replaced():
            return original(path, *args, **kwargs)
        whole = _whole(path, kwargs.get("dir_fd"))
        with self._on_disk() as files:
            place = files.to_read(whole, follow=kwargs.get("follow_symlinks", follow))
        return _called_at(place, whole, path, lambda where: original(where, *args, **kwargs))

    def _hidden(self, folder: Any, names: list[Any]) -> set[str]:
        with self._on_disk() as files:
            return files.hidden_in(_whole(os.curdir if folder is None else folder), list(map(os.fsdecode, names)))

    def _listdir(self, original: Any, path: Any = None) -> list[Any]:
        names = original(path)
        if not self._files.any_replaced():
            return names
        os.stat(path or os.curdir)  # Raises if the run has deleted the folder itself.
        hidden = self._hidden(path, names)
        return [name for name in names if os.fsdecode(name) not in hidden]

    def _scandir(self, original: Any, path: Any = None) -> Any:
        if not self._files.any_replaced():
            return original(path)
        shown = set(os.listdir(path))
        with original(path) as entries:
            return _Entries([entry for entry in entries if entry.name in shown])

    def _connecting(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        """SQLite refuses a file that is not at the path it was opened by, so it is given the copy's own path."""
        path = os.fsdecode(database)
        uri = urlsplit(path) if path.startswith("file:") else None
        if uri is not None:
            path = unquote(uri.path)
        if path in ("", ":memory:") or (uri is not None and "mode=memory" in uri.query):
            return original(database, *args, **kwargs)
        with self._on_disk() as files:
            is_first_use = files.to_read(path) == path
            place = files.to_open(path, _READ if uri is not None and "mode=ro" in uri.query else _UPDATE)
            for suffix in ("-wal", "-journal", "-shm"):
                if place == path:
                    files.note_if_new(path + suffix)
                elif is_first_use and os.path.exists(path + suffix):  # It may hold the latest rows.
                    shutil.copyfile(path + suffix, place + suffix)
        return original(place if uri is None else f"file:{quote(place)}?{uri.query}", *args, **kwargs)

    def _opening(self, index: int, name: str, flags: int | str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        def call(where: Any) -> Any:
            if name in kwargs:
                return original(*args, **kwargs | {name: where})
            return original(*args[:index], where, *args[index + 1 :], **kwargs)

        path = _argument(args, kwargs, index, name)
        if not _is_path(path):
            return original(*args, **kwargs)
        if isinstance(flags, str):
            flags = _flags(_argument(args, kwargs, index + 1, "mode") or flags)
        with self._on_disk() as files:
            place = files.to_open(_whole(path), flags)
        return _called_at(place, _whole(path), path, call)

    def _opening_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        whole = _whole(path, kwargs.get("dir_fd"))
        with self._on_disk() as files:
            place = files.to_open(whole, flags)
            return _called_at(place, whole, path, lambda where: original(where, flags, *args, **kwargs))

    def _filling(self, index: int, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        folder = pathlib.Path(_argument(args, kwargs, index, name))
        with self._on_disk() as files:
            for path in folder.rglob("*"):
                if files.is_protected(str(path), follow=False):
                    raise ChangeRefused(f"write natively into {folder}, which holds {path}")
            for path in (folder, *folder.parents):
                files.note_if_new(str(path))
        try:
            return original(*args, **kwargs)
        finally:
            with self._on_disk() as files:
                for path in folder.rglob("*"):
                    files.note_made(os.path.realpath(path))

    def _making_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        with self._on_disk() as files:
            if not files.make_folder(_whole(path, kwargs.get("dir_fd"))):
                original(path, *args, **kwargs)

    def _making_symlink(self, original: Any, src: Any, dst: Any, *_: Any, **kwargs: Any) -> None:
        with self._on_disk() as files:
            files.make_symlink(os.fsdecode(src), _whole(dst, kwargs.get("dir_fd")))

    def _removing(self, change: Any, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        with self._on_disk():
            change(_whole(path, dir_fd))

    def _transferring(self, change: Any, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        with self._on_disk():
            change(_whole(src, kwargs.get("src_dir_fd")), _whole(dst, kwargs.get("dst_dir_fd")))

    def _changing_metadata(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        with self._on_disk() as files:
            if not files.is_protected(_whole(path, kwargs.get("dir_fd"))):
                original(path, *args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Python reports these events whoever causes them, so this meets what slipped past the wrappers."""
        if event == "open" and args[2] & WRITING:
            paths = args[:1]
        elif event in ("os.remove", "os.rename", "os.truncate"):
            paths = args[:2]
        else:
            return
        if self._is_ours():
            return
        with self._on_disk() as files:
            for path in map(_whole, filter(_is_path, paths)):
                fails_anyway = event == "open" and args[2] & os.O_EXCL
                if files.is_protected(path) and os.path.isfile(path) and not fails_anyway:
                    raise ChangeRefused(f"change {os.path.abspath(path)} in a way that cannot be diverted")
                files.note_if_new(path)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    return args[index] if index < len(args) else kwargs.get(name)


def _called_at(place: str, whole: str, given: Any, call: Callable[[Any], Any]) -> Any:
    """Call with the path as it was given, or with the place that it is diverted to. An error names the former."""
    if place == whole:
        return call(given)
    try:
        return call(place)
    except OSError as error:
        error.filename = os.fspath(given)
        raise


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
