"""What a dry run's change to a file does instead, so that no file that was there before changes.

Writing to such a file goes to a copy, and deleting it only hides it. A new file is really made, and is noted so that
it can be removed. The notes are links in the scratch folder, which all processes of the run share.

So a second run is judged on the data that it has just prepared. A change of mode, owner or times does nothing. A new
link or a folder in place of a file is refused, as is a copy that would take over half of the free space.
"""

import errno
import filecmp
import hashlib
import os
import posix
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from .config import LaunchConfig

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
#: Downloads and compiled kernels are worth keeping.
_CACHES = ("~/.cache", "~/.triton")
#: The variables that name caches, and the folders under each that are one.
CACHE_VARIABLES = {
    "XDG_CACHE_HOME": ("huggingface", "torch", "modelscope"),
    "HF_HOME": ("hub", "datasets", "xet", "modules", "assets"),
    "TORCH_HOME": ("hub",),
    "MODELSCOPE_CACHE": ("hub", "models", "datasets"),
    **dict.fromkeys(("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"), ("",)),
    **dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), ("",)),
}


class ChangeRefused(Exception):
    """A change that can neither be made nor imitated. It ends the run, which would otherwise go on with old data."""

    def __init__(self, attempt: str, advice: str = "Move or delete it yourself") -> None:
        super().__init__(f"The run would {attempt}, and probes changes none of your files. {advice}, or use the guard.")


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _unfollowed(path: str) -> str:
    """Resolve every link but the last, as deleting and renaming do."""
    folder, name = os.path.split(path.rstrip(os.sep))
    if name in ("", os.curdir, os.pardir):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _require_room(path: str, destination: str) -> None:
    """Refuse to copy a file or folder that would take over half of the free space at `destination`."""
    inner = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    size = sum(os.lstat(file).st_size for file in [path, *inner])
    if size > shutil.disk_usage(os.path.dirname(destination)).free / 2:
        attempt = f"change {path} ({size / 1e9:.1f} GB), for a copy of which there is no room"
        raise ChangeRefused(attempt, "Open it read-only, set TMPDIR to a larger disk")


class FileOverlay:
    """The files as the run sees them. Each method needs the real `os` functions."""

    def __init__(self, config: LaunchConfig) -> None:
        self.config = config
        self._scratch = str(config.path())

    def any_replaced(self) -> bool:
        """Return quickly whether any file has been replaced or hidden. Until then, reading needs no diverting."""
        return posix.access(f"{self._scratch}/any-replaced", os.F_OK)  # Unlike os.access, it is never wrapped.

    def is_users(self, path: str) -> bool:
        """Return whether this resolved path was there before the run."""
        if path.startswith((self._scratch, "/proc/", "/sys/")) or not os.path.lexists(path):
            return False
        if any(self._is_noted("made", str(ancestor)) for ancestor in (path, *Path(path).parents)):
            return False
        # The libraries' locks must stay real, so that they hold against a download by another run.
        is_lock = path.endswith(".lock") and not os.lstat(path).st_size
        return not (is_lock and any(map(Path(path).is_relative_to, self._caches())))

    def to_read(self, path: str, *, follow: bool = True) -> str:
        """Return where to read `path`. For a deleted file, there is nothing at that place."""
        resolved = self._resolve(path, follow=follow)
        if self._is_noted("replaced", resolved):
            return self._copy_of(resolved)
        return path

    def to_open(self, path: str, flags: int) -> str:
        """Return where to open `path` with these flags of `os.open`."""
        if not flags & WRITING:
            return self.to_read(path)
        resolved = self._resolve(path)
        if self._is_noted("replaced", resolved):
            return self._copy_of(resolved)
        is_shared_memory = flags & os.O_NOFOLLOW and os.path.dirname(resolved) == "/dev/shm"
        is_users_file = self.is_users(resolved) and os.path.isfile(resolved)
        if is_users_file and not flags & os.O_EXCL and not is_shared_memory:
            return self._replace(resolved, keep_content=not flags & os.O_TRUNC)
        if flags & os.O_CREAT:
            self.note_if_new(resolved)
        return path

    def is_protected(self, path: str, *, follow: bool = True) -> bool:
        """Return whether a change to its mode, owner or times is to be skipped."""
        return self.is_users(self._resolve(path, follow=follow))

    def hidden_in(self, folder: str, names: list[str]) -> set[str]:
        """Return those of the folder's `names` that the run has deleted."""
        folder = os.path.realpath(folder)
        return {name for name in names if self._is_hidden(os.path.join(folder, name))}

    def note_if_new(self, path: str) -> None:
        """Call before `path` may be created, so that it is removed at the end."""
        path = _unfollowed(path)
        if not os.path.lexists(path):
            self.note_made(path)

    def note_made(self, path: str) -> None:
        if not path.startswith(self._scratch):
            self._note("made", path)

    def make_folder(self, path: str) -> bool:
        """Return True if a hidden folder was shown again, so that none is to be made. What it held stays hidden."""
        path = _unfollowed(path)
        if not self._is_hidden(path):
            self.note_if_new(path)
            return False
        if not _is_folder(path):
            raise ChangeRefused(f"put a folder in place of {path}")
        self._forget("replaced", path)
        return True

    def make_symlink(self, target: str, path: str) -> None:
        path = _unfollowed(path)
        if not self._is_hidden(path):
            self.note_if_new(path)
            os.symlink(target, path)
        elif os.path.islink(path) and os.readlink(path) == target:
            self._forget("replaced", path)
        else:
            raise ChangeRefused(f"put a new link in place of {path}")

    def make_hard_link(self, source: str, path: str) -> None:
        """Link to a file of the run's own. One of the user's is copied, since writing to a link would change it."""
        path = _unfollowed(path)
        if not self.is_protected(source) and not self._is_hidden(path):
            self.note_if_new(path)
            os.link(source, path)
        elif os.path.lexists(self.to_read(path, follow=False)):
            raise _error(errno.EEXIST, path)
        else:
            self._copy(self.to_read(source), self.to_open(path, WRITING))

    def remove(self, path: str) -> None:
        path = _unfollowed(path)
        if self.is_users(path):
            if _is_folder(self._existing(path)):
                raise _error(errno.EISDIR, path)
            self._hide(path)
        else:
            os.unlink(path)
            self._forget("made", path)

    def remove_folder(self, path: str) -> None:
        path = _unfollowed(path)
        if self.is_users(path):
            if self._listing(self._existing(path)):
                raise _error(errno.ENOTEMPTY, path)
            self._hide(path)
        else:
            os.rmdir(path)
            self._forget("made", path)

    def move(self, source: str, target: str) -> None:
        source = _unfollowed(source)
        target = _unfollowed(target)
        content = self._existing(source)
        if source == target:
            return
        if not self.is_users(source) and not self.is_users(target):
            self._move_own(source, target)
        elif _is_folder(content):
            self._move_folder(source, target)
        else:
            if os.path.lexists(self.to_read(target, follow=False)):
                self.remove(target)
            if os.path.islink(content):
                self.make_symlink(os.readlink(content), target)
            else:
                self._copy(content, self.to_open(target, WRITING))
            self.remove(source)

    def deleted(self) -> Iterator[str]:
        """Yield the user's files that the run has deleted."""
        return filter(self._is_hidden, self._noted("replaced"))

    def changed(self) -> Iterator[str]:
        """Yield the user's files that the run has deleted, or rewritten with other content."""
        for path in self._noted("replaced"):
            copy = self._copy_of(path)
            if not os.path.isfile(path):
                continue
            if not os.path.exists(copy) or not filecmp.cmp(path, copy, shallow=False):
                yield path

    def remove_new_files(self) -> None:
        """Remove what the run has created.

        What was added to a cache stays, and so does a folder that holds anything which the run did not make.
        """
        kept = [cache for cache in self._caches() if not Path.cwd().is_relative_to(cache)]
        created = [path for path in self._noted("made") if not any(map(Path(path).is_relative_to, kept))]
        for folder in filter(_is_folder, created):
            if not os.access(folder, os.W_OK):  # As the copy of a read-only folder is.
                with suppress(OSError):
                    os.chmod(folder, 0o700)
        for path in reversed(created):
            with suppress(OSError):
                if _is_folder(path):
                    os.rmdir(path)
                else:
                    os.unlink(path)

    def note_cache(self, variable: str, value: str) -> None:
        for name in CACHE_VARIABLES[variable]:
            self._note("caches", os.path.realpath(os.path.join(os.path.expanduser(value), name)))

    def _caches(self) -> list[str]:
        return [*(os.path.realpath(os.path.expanduser(cache)) for cache in _CACHES), *self._noted("caches")]

    def _move_own(self, source: str, target: str) -> None:
        """Really rename what the run has created, and move its notes along."""
        inner = list(Path(source).rglob("*")) if _is_folder(source) else []
        self.note_if_new(target)
        os.rename(source, target)
        self._forget("made", source)
        for path in inner:
            self._forget("made", str(path))
            self.note_made(str(target / path.relative_to(source)))

    def _move_folder(self, source: str, target: str) -> None:
        """Imitate renaming a folder, one entry at a time."""
        if Path(target).is_relative_to(source):
            raise _error(errno.EINVAL, target)
        _require_room(source, target)
        if os.path.lexists(self.to_read(target, follow=False)):
            self.remove_folder(target)
        if not self.make_folder(target):
            os.mkdir(target)
        for name in self._listing(source):
            self.move(os.path.join(source, name), os.path.join(target, name))
        self.remove_folder(source)

    def _listing(self, folder: str) -> set[str]:
        names = os.listdir(folder)
        return set(names) - self.hidden_in(folder, names)

    def _existing(self, path: str) -> str:
        """Return where to read `path`. Raise if it does not exist for the run."""
        content = self.to_read(path, follow=False)
        if not os.path.lexists(content):
            raise _error(errno.ENOENT, path)
        return content

    def _resolve(self, path: str, *, follow: bool = True) -> str:
        """Resolve the links in `path`. One that the run has deleted leads nowhere."""
        path = _unfollowed(path)
        if follow and os.path.islink(path) and not self._is_noted("replaced", path):
            return os.path.realpath(path)
        return path

    def _replace(self, path: str, *, keep_content: bool) -> str:
        """Give the run a copy, and return its path. It is made aside, since another rank may be doing the same."""
        copy = self._copy_of(path)
        draft = f"{copy}.{os.getpid()}"
        self._copy(path if keep_content else os.devnull, draft)
        if not os.path.lexists(copy):
            os.rename(draft, copy)
        self._note_replaced(path)
        return copy

    def _copy(self, source: str, destination: str) -> None:
        _require_room(source, destination)
        shutil.copyfile(source, destination)

    def _hide(self, path: str) -> None:
        Path(self._copy_of(path)).unlink(missing_ok=True)
        self._note_replaced(path)

    def _note_replaced(self, path: str) -> None:
        self.config.path("any-replaced").touch()
        self._note("replaced", path)
        if path.endswith(".py") and self.is_users(cache_from_source(path)):  # An import would take the old bytecode.
            self._hide(cache_from_source(path))

    def _is_hidden(self, path: str) -> bool:
        return self._is_noted("replaced", path) and not os.path.lexists(self._copy_of(path))

    def _copy_of(self, path: str) -> str:
        extension = os.path.splitext(path)[1][:20]
        return self._entry("copies", path) + extension

    def _entry(self, kind: str, path: str) -> str:
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()
        return f"{self._scratch}/{kind}/{digest}"

    def _note(self, kind: str, path: str) -> None:
        with suppress(FileExistsError):
            os.symlink(path, self._entry(kind, path))

    def _forget(self, kind: str, path: str) -> None:
        Path(self._entry(kind, path)).unlink(missing_ok=True)

    def _is_noted(self, kind: str, path: str) -> bool:
        return os.path.islink(self._entry(kind, path))

    def _noted(self, kind: str) -> list[str]:
        return sorted(map(os.readlink, self.config.path(kind).iterdir()))
