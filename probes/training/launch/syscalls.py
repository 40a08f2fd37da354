"""Answering every system call of a dry run that could change a file, whichever library or language makes it.

It is tested on x86-64, and written for ARM64 too. Under the filter, setuid gains no privileges and io_uring is
unavailable. Native code that lists a folder still sees the names of hidden files, and fails if it opens one. Devices
and POSIX shared memory are not protected.
"""

import ctypes
import errno
import os
import platform
import re
import select
import threading
from contextlib import suppress

from ...errors import quote
from . import seccomp
from .overlay import WRITING, ChangeRefused, FileOverlay

#: Name: its number on x86-64 and on ARM64, what it does, and its arguments. A path is relative to the `at` before it.
_CALLS = {
    "open": (2, None, "open", "path flags mode"),
    "openat": (257, 56, "open", "at path flags mode"),
    "creat": (85, None, "open", "path mode"),
    "truncate": (76, 45, "truncate", "path length"),
    "unlink": (87, None, "remove", "path"),
    "unlinkat": (263, 35, "remove", "at path flags"),
    "rmdir": (84, None, "rmdir", "path"),
    "rename": (82, None, "move", "path path"),
    "renameat": (264, 38, "move", "at path at path"),
    "renameat2": (316, 276, "move", "at path at path flags"),
    "mkdir": (83, None, "mkdir", "path"),
    "mkdirat": (258, 34, "mkdir", "at path"),
    "mknod": (133, None, "mknod", "path"),
    "mknodat": (259, 33, "mknod", "at path"),
    "link": (86, None, "link", "path path"),
    "linkat": (265, 37, "link", "at path at path"),
    "symlink": (88, None, "symlink", "target path"),
    "symlinkat": (266, 36, "symlink", "target at path"),
    "chmod": (90, None, "metadata", "path"),
    "fchmod": (91, 52, "metadata", "at"),
    "fchmodat": (268, 53, "metadata", "at path"),
    "fchmodat2": (452, 452, "metadata", "at path"),
    "chown": (92, None, "metadata", "path"),
    "fchown": (93, 55, "metadata", "at"),
    "lchown": (94, None, "metadata", "path"),
    "fchownat": (260, 54, "metadata", "at path"),
    "utime": (132, None, "metadata", "path"),
    "utimes": (235, None, "metadata", "path"),
    "futimesat": (261, None, "metadata", "at path"),
    "utimensat": (280, 88, "metadata", "at path"),
    "setxattr": (188, 5, "metadata", "path"),
    "lsetxattr": (189, 6, "metadata", "path"),
    "fsetxattr": (190, 7, "metadata", "at"),
    "removexattr": (197, 14, "metadata", "path"),
    "lremovexattr": (198, 15, "metadata", "path"),
    "fremovexattr": (199, 16, "metadata", "at"),
}
#: Newer ways to do the same, from which libraries fall back: io_uring_setup, openat2, setxattrat and removexattrat.
_ABSENT = (425, 437, 463, 466)
_AT_FDCWD = -100
_AT_REMOVEDIR = 0x200


def _calls_by_number() -> dict[int, tuple[str, list[str]]]:
    """Return the action and the names of the arguments of each call that this machine has."""
    calls = {}
    for x86, arm, action, names in _CALLS.values():
        number = x86 if platform.machine() == "x86_64" else arm
        if number is not None:
            calls[number] = (action, names.split())
    return calls


_BY_NUMBER = _calls_by_number()


def hold_calls() -> int | None:
    """Install the filter in this process, and return the descriptor for `SyscallListener`, if the system allows it."""
    return seccomp.install_filter(_BY_NUMBER, _ABSENT) if seccomp.is_supported() else None


class SyscallListener(threading.Thread):
    """Answers the calls that `hold_calls` holds in the process `pid`, and in those that it starts."""

    def __init__(self, descriptor: int, pid: int, files: FileOverlay) -> None:
        super().__init__(daemon=True)
        self._descriptor = descriptor
        self._files = files
        #: Held while a call is answered.
        self.busy = threading.Lock()
        self.enforces = True
        try:
            open(f"/proc/{pid}/mem", "rb").close()
        except OSError:  # A hardened system lets no process read another's memory, which is where the paths are.
            self.enforces = False

    def run(self) -> None:
        waiting = select.poll()
        waiting.register(self._descriptor, select.POLLIN)
        while waiting.poll()[0][1] & select.POLLIN:
            with self.busy, suppress(OSError):  # The caller has been killed or interrupted.
                self._answer(seccomp.receive(self._descriptor))

    def _answer(self, call: seccomp.HeldCall) -> None:
        """Answer one call. One that ends the run is left waiting, or the script could catch an error and go on."""
        try:
            self._carry_out(call)
        except OSError as error:
            call.fail(error.errno or errno.EIO)
        except ChangeRefused as refusal:
            self._files.config.answer(error=str(refusal))
        except Exception as error:
            self._files.config.answer(error=quote(error), crashed=True)

    def _carry_out(self, call: seccomp.HeldCall) -> None:
        """Let the kernel run the call, or do to the overlay what it asks."""
        files = self._files
        action, names = _BY_NUMBER[call.number]
        arguments = dict(zip(names, call.arguments, strict=False))
        flags = ctypes.c_int(arguments.get("flags", 0)).value
        if action == "open" and "flags" not in arguments:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        only_reads = action == "open" and not flags & WRITING
        if not self.enforces or (only_reads and not files.any_replaced()):
            return call.proceed()
        path, *others = _paths(call, names)
        match action:
            case "open":
                return self._open(call, path, flags, arguments["mode"])
            case "truncate":
                os.truncate(files.to_open(path, os.O_WRONLY), ctypes.c_long(arguments["length"]).value)
            case "remove" if not flags & _AT_REMOVEDIR:
                files.remove(path)
            case "remove" | "rmdir":
                files.remove_folder(path)
            case "move" if flags:  # As on a file system that has no such flags.
                return call.fail(errno.EINVAL)
            case "move":
                files.move(path, others[0])
            case "link":
                files.make_hard_link(path, others[0])
            case "symlink":
                files.make_symlink(call.text_at(arguments["target"]), path)
            case "mknod":
                files.note_if_new(path)
                return call.proceed()
            case "mkdir" if not files.make_folder(path):
                return call.proceed()
            case "metadata" if not files.is_protected(path) and not files.is_protected(path, follow=False):
                return call.proceed()
        call.succeed()

    def _open(self, call: seccomp.HeldCall, path: str, flags: int, mode: int) -> None:
        place = self._files.to_open(path, flags)
        if place == path or flags & os.O_PATH:
            return call.proceed()
        descriptor = os.open(place, flags, mode & 0o777)
        try:
            call.return_file(descriptor, flags)
        finally:
            os.close(descriptor)


def _paths(call: seccomp.HeldCall, names: list[str]) -> list[str]:
    """Return the call's paths, in a form that means the same in this process."""
    process = f"/proc/{call.thread}"
    paths = []
    at = "cwd"
    for name, value in zip(names, call.arguments, strict=False):
        if name == "at":
            descriptor = ctypes.c_int(value).value
            at = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
        elif name == "path" and value:
            path = re.sub(r"^/(proc/self|proc/thread-self|dev(?=/fd/))", process, call.text_at(value))
            if not path and at == "cwd":
                raise FileNotFoundError(errno.ENOENT, "")
            paths.append(os.path.join(process, at, path))
    return paths or [os.path.join(process, at)]
