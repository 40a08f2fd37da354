"""Linux's seccomp notifications: the kernel holds chosen system calls until another process has answered them.

The filter needs no privileges, and holds for every thread and child of the process that installs it. Landlock cannot
do this job: it lets a new file be written only where the existing files beside it may be written too.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
import sys
from collections.abc import Collection
from dataclasses import dataclass

#: By machine, the kernel's code for its architecture, and the number of the seccomp call.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
#: The first kernel that can hand a file descriptor to the caller.
_OLDEST_KERNEL = (5, 9)

# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_FAIL = 0x00050000
_SET_MODE_FILTER = 1
_NEW_LISTENER = 1 << 3
_WAIT_KILLABLE = 1 << 5
_CONTINUE = 1
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ADD_DESCRIPTOR = 0x40182103
_NO_NEW_PRIVILEGES = 38
#: id, thread, flags, number of the call, architecture, instruction pointer, and six arguments.
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")


def is_supported() -> bool:
    if sys.platform != "linux" or platform.machine() not in _MACHINES or sys.maxsize < 2**32:
        return False
    version = tuple(int(number) for number in re.findall(r"\d+", platform.release()))
    return version >= _OLDEST_KERNEL


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def install_filter(held: Collection[int], absent: Collection[int]) -> int | None:
    """Hold these calls from now on, and return the descriptor that receives them. None if the system forbids it.

    The calls in `absent` fail as on a kernel that lacks them.
    """
    architecture, seccomp = _MACHINES[platform.machine()]
    rules = dict.fromkeys(held, _NOTIFY) | dict.fromkeys(absent, _FAIL | errno.ENOSYS)
    program = [
        (_LOAD, 0, 0, 4),  # The call's architecture.
        (_JUMP_IF_EQUAL, 1, 0, architecture),
        (_RETURN, 0, 0, _ALLOW),
        (_LOAD, 0, 0, 0),  # Its number.
    ]
    for number, action in rules.items():
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, action)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    prctl(_NO_NEW_PRIVILEGES, 1)
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):  # The first needs Linux 5.19.
        listener = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, flags)), header)
        if listener >= 0:
            return int(listener)
    return None


@dataclass(frozen=True)
class HeldCall:
    """A system call that waits for its answer. Each method raises OSError if the caller has been killed."""

    listener: int
    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]

    def text_at(self, address: int) -> str:
        """Read a C string from the caller's memory."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])

    def proceed(self) -> None:
        """Let the kernel run the call."""
        self._send(0, 0, _CONTINUE)

    def succeed(self) -> None:
        """Return 0 without running the call."""
        self._send(0, 0, 0)

    def fail(self, code: int) -> None:
        self._send(0, -code, 0)

    def return_file(self, descriptor: int, flags: int) -> None:
        """Give the caller a copy of our descriptor, as the result of its `open`."""
        request = bytearray(struct.pack("=QIIII", self.id, 0, descriptor, 0, flags & os.O_CLOEXEC))
        self._send(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, request), 0, 0)

    def _send(self, value: int, error: int, flags: int) -> None:
        fcntl.ioctl(self.listener, _SEND, bytearray(struct.pack("=QqiI", self.id, value, error, flags)))


def receive(listener: int) -> HeldCall:
    buffer = bytearray(_NOTIFICATION.size)
    fcntl.ioctl(listener, _RECEIVE, buffer)
    call_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    return HeldCall(listener, call_id, thread, number, tuple(arguments))
