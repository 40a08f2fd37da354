"""Sending a process's own file functions through `FileOverlay`.

Where the kernel holds the calls that change files, only looking at files is left to do here.

Elsewhere this follows Python's file functions, `torch.save`, safetensors, tokenizers, Arrow's writers, Polars, SQLite
and h5py. Arrow's `write_dataset` and a tokenizer model's `save` are refused for a folder with files of the user's.
Other native code writes for real, and reads the old content of a changed file.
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
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from .config import LaunchConfig
from .import_hooks import ImportHooks, Original, Wrapper, wrap
from .overlay import CACHE_VARIABLES, WRITING, ChangeRefused, FileOverlay

#: A path as the standard library takes it.
AnyPath = str | bytes | os.PathLike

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


def _is_path(value: object) -> bool:
    return isinstance(value, AnyPath) and os.fspath(value) not in ("", b"")


def _full_path(path: AnyPath | int, dir_fd: int | None = None) -> str:
    """Return a path, or a descriptor, as a string that needs no `dir_fd`."""
    if isinstance(path, int):
        return _full_path(os.curdir, path)
    if dir_fd is None:
        return os.fsdecode(path)
    if sys.platform == "darwin":
        folder = os.fsdecode(fcntl.fcntl(dir_fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        folder = f"/proc/self/fd/{dir_fd}"
    return os.path.join(folder, os.fsdecode(path))


def _flags_of_mode(mode: str) -> int:
    """Return the flags of `os.open` for a mode of `open`, or of h5py, whose "w-" means "x"."""
    if "w" in mode and "-" not in mode:
        return _REWRITE
    if "x" in mode or "-" in mode:
        return _UPDATE | os.O_EXCL
    if "a" in mode or "+" in mode:
        return _UPDATE
    return _READ


class FileHooks:
    """The wrappers of one process's file functions. Each takes the `original` function, and then its arguments."""

    def __init__(self, config: LaunchConfig) -> None:
        self._config = config
        self._files = FileOverlay(config)
        self._thread = threading.local()

    def install(self, hooks: ImportHooks) -> None:
        for variable in CACHE_VARIABLES.keys() & os.environ.keys():
            self._note_cache("os.putenv", (variable, os.environ[variable]))
        sys.addaudithook(self._note_cache)
        for name in ("stat", "lstat", "access"):
            self._wrap(os, name, partial(self._stat, name != "lstat"))
        self._wrap(os, "listdir", self._listdir)
        self._wrap(os, "scandir", self._scandir)
        hooks.wrap("sqlite3.dbapi2:connect", self._sqlite_connect)
        if not self._config.is_enforced():
            self._divert_changes(hooks)

    def changed_unseen(self) -> list[str]:
        """Return the files that the run has changed, and of which native code may have read the old content."""
        with self._unhooked() as files:
            if self._config.is_enforced():
                return []
            return list(files.changed())

    def _divert_changes(self, hooks: ImportHooks) -> None:
        """Wrap every known function that changes a file, for a system whose kernel cannot hold the calls."""
        sys.addaudithook(self._audit)
        self._wrap(io, "open", partial(self._open, 0, "file", "r"))
        builtins.open = io.open
        self._wrap(os, "open", self._os_open)
        self._wrap(os, "truncate", partial(self._open, 0, "path", os.O_WRONLY))
        self._wrap(os, "mkdir", self._mkdir)
        self._wrap(os, "symlink", self._symlink)
        files = self._files
        self._wrap(os, "remove", partial(self._remove, files.remove))
        self._wrap(os, "unlink", partial(self._remove, files.remove))
        self._wrap(os, "rmdir", partial(self._remove, files.remove_folder))
        self._wrap(os, "rename", partial(self._move_or_link, files.move))
        self._wrap(os, "replace", partial(self._move_or_link, files.move))
        self._wrap(os, "link", partial(self._move_or_link, files.make_hard_link))
        for name in ("chmod", "chown", "utime"):
            self._wrap(os, name, self._change_metadata)
        for target, argument in _NATIVE.items():
            hooks.wrap(target, partial(self._open, *argument))
        for target, folder in _NATIVE_IN_FOLDER.items():
            hooks.wrap(target, partial(self._write_into_folder, *folder))

    def _wrap(self, module: ModuleType, name: str, wrapper: Wrapper) -> None:
        """Wrap a function of the standard library, also where a class there has bound it at import."""

        def unless_ours(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_ours():
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        original = getattr(module, name)
        wrap(module, name, unless_ours)
        wrapped = getattr(module, name)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in functions:
                functions.add(wrapped)
        for holder in (*vars(pathlib).values(), *vars(glob).values()):
            if not isinstance(holder, type):
                continue
            for key in list(vars(holder)):
                if getattr(holder, key, None) is original:
                    setattr(holder, key, staticmethod(wrapped))

    def _is_ours(self) -> bool:
        """Return whether this thread is inside `_unhooked`."""
        return getattr(self._thread, "is_ours", False)

    @contextmanager
    def _unhooked(self) -> Iterator[FileOverlay]:
        """Give the calling thread the real functions. A refused change in the block ends the run."""
        was_ours = self._is_ours()
        self._thread.is_ours = True
        try:
            yield self._files
        except ChangeRefused as refusal:
            self._config.end(error=str(refusal))
        finally:
            self._thread.is_ours = was_ours

    def _note_cache(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.putenv" and os.fsdecode(args[0]) in CACHE_VARIABLES and args[1]:
            with self._unhooked() as files:
                files.note_cache(*map(os.fsdecode, args))

    def _stat(self, follow: bool, original: Original, path: AnyPath, *args: Any, **kwargs: Any) -> Any:
        if not _is_path(path) or not self._files.any_replaced():
            return original(path, *args, **kwargs)
        full_path = _full_path(path, kwargs.get("dir_fd"))
        with self._unhooked() as files:
            place = files.to_read(full_path, follow=kwargs.get("follow_symlinks", follow))
        return _call_diverted(place, full_path, path, lambda where: original(where, *args, **kwargs))

    def _hidden(self, folder: Any, names: list[Any]) -> set[str]:
        with self._unhooked() as files:
            return files.hidden_in(_full_path(os.curdir if folder is None else folder), list(map(os.fsdecode, names)))

    def _listdir(self, original: Original, path: Any = None) -> list[Any]:
        names = original(path)
        if not self._files.any_replaced():
            return names
        os.stat(path or os.curdir)  # Raises if the run has deleted the folder itself.
        hidden = self._hidden(path, names)
        return [name for name in names if os.fsdecode(name) not in hidden]

    def _scandir(self, original: Original, path: Any = None) -> Any:
        if not self._files.any_replaced():
            return original(path)
        shown = set(os.listdir(path))
        with original(path) as entries:
            return _ScandirResult([entry for entry in entries if entry.name in shown])

    def _sqlite_connect(self, original: Original, database: AnyPath, *args: Any, **kwargs: Any) -> Any:
        """Open a database by its copy's own path. SQLite refuses a file that is not at the path it was opened by."""
        path = os.fsdecode(database)
        is_uri = path.startswith("file:")
        query = ""
        if is_uri:
            uri = urlsplit(path)
            path = unquote(uri.path)
            query = uri.query
        if path in ("", ":memory:") or "mode=memory" in query:
            return original(database, *args, **kwargs)
        with self._unhooked() as files:
            is_first_use = files.to_read(path) == path
            place = files.to_open(path, _READ if "mode=ro" in query else _UPDATE)
            for suffix in ("-wal", "-journal", "-shm"):
                if place == path:
                    files.note_if_new(path + suffix)
                elif is_first_use and os.path.exists(path + suffix):  # It may hold the latest rows.
                    shutil.copyfile(path + suffix, place + suffix)
        if is_uri:
            place = f"file:{quote(place)}?{query}"
        return original(place, *args, **kwargs)

    def _open(self, index: int, name: str, flags: int | str, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Divert a function that opens the path at `index` or `name`. `flags` is as in `_NATIVE`."""

        def call(where: Any) -> Any:
            if name in kwargs:
                return original(*args, **kwargs | {name: where})
            return original(*args[:index], where, *args[index + 1 :], **kwargs)

        path = _argument(args, kwargs, index, name)
        if not _is_path(path):
            return original(*args, **kwargs)
        if isinstance(flags, str):
            flags = _flags_of_mode(_argument(args, kwargs, index + 1, "mode") or flags)
        with self._unhooked() as files:
            place = files.to_open(_full_path(path), flags)
        return _call_diverted(place, _full_path(path), path, call)

    def _os_open(self, original: Original, path: AnyPath, flags: int, *args: Any, **kwargs: Any) -> Any:
        full_path = _full_path(path, kwargs.get("dir_fd"))
        with self._unhooked() as files:
            place = files.to_open(full_path, flags)
            return _call_diverted(place, full_path, path, lambda where: original(where, flags, *args, **kwargs))

    def _write_into_folder(self, index: int, name: str, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Let native code fill a folder that holds nothing of the user's, and note what it makes there."""
        folder = pathlib.Path(_argument(args, kwargs, index, name))
        with self._unhooked() as files:
            for path in folder.rglob("*"):
                if files.is_protected(str(path), follow=False):
                    raise ChangeRefused(f"write natively into {folder}, which holds {path}")
            for path in (folder, *folder.parents):
                files.note_if_new(str(path))
        try:
            return original(*args, **kwargs)
        finally:
            with self._unhooked() as files:
                for path in folder.rglob("*"):
                    files.note_made(os.path.realpath(path))

    def _mkdir(self, original: Original, path: AnyPath, *args: Any, **kwargs: Any) -> None:
        with self._unhooked() as files:
            if not files.make_folder(_full_path(path, kwargs.get("dir_fd"))):
                original(path, *args, **kwargs)

    def _symlink(self, original: Original, src: AnyPath, dst: AnyPath, *_: Any, **kwargs: Any) -> None:
        with self._unhooked() as files:
            files.make_symlink(os.fsdecode(src), _full_path(dst, kwargs.get("dir_fd")))

    def _remove(
        self, change: Callable[[str], None], original: Original, path: AnyPath, *, dir_fd: int | None = None
    ) -> None:
        with self._unhooked():
            change(_full_path(path, dir_fd))

    def _move_or_link(
        self, change: Callable[[str, str], None], original: Original, src: AnyPath, dst: AnyPath, **kwargs: Any
    ) -> None:
        with self._unhooked():
            change(_full_path(src, kwargs.get("src_dir_fd")), _full_path(dst, kwargs.get("dst_dir_fd")))

    def _change_metadata(self, original: Original, path: AnyPath, *args: Any, **kwargs: Any) -> None:
        with self._unhooked() as files:
            if not files.is_protected(_full_path(path, kwargs.get("dir_fd"))):
                original(path, *args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Refuse a change that slipped past the wrappers. Python reports these events whoever causes them."""
        if event == "open" and args[2] & WRITING:
            paths = args[:1]
        elif event in ("os.remove", "os.rename", "os.truncate"):
            paths = args[:2]
        else:
            return
        if self._is_ours():
            return
        fails_anyway = event == "open" and args[2] & os.O_EXCL
        with self._unhooked() as files:
            for path in map(_full_path, filter(_is_path, paths)):
                if files.is_protected(path) and os.path.isfile(path) and not fails_anyway:
                    raise ChangeRefused(f"change {os.path.abspath(path)} in a way that cannot be diverted")
                files.note_if_new(path)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    return args[index] if index < len(args) else kwargs.get(name)


def _call_diverted(place: str, full_path: str, given: AnyPath, call: Callable[[Any], Any]) -> Any:
    """Call with the path as it was given, or with the place that it is diverted to. An error names the former."""
    if place == full_path:
        return call(given)
    try:
        return call(place)
    except OSError as error:
        error.filename = os.fspath(given)
        raise


class _ScandirResult:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_ScandirResult":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
