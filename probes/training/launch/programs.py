"""Which programs a dry run may start: Python, which gets our hooks, and tools that change nothing."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from .config import LaunchConfig
from .import_hooks import ImportHooks, Original, wrap

#: What libraries and scripts run to learn about the machine.
_HARMLESS = re.compile(
    r"cat|cd|clear|cut|date|df|du|echo|exit|false|file|free|getconf|grep|head|hostname|id|ldconfig|ldd|ls|lsb_release"
    r"|lscpu|lspci|nproc|printenv|ps|pwd|sleep|sw_vers|sysctl|tail|tr|true|uname|wc|which|whoami|[\w-]+-smi"
    r"|rocminfo|hipconfig|(offload|amdgpu|nvptx)-arch"
)
#: What compiles a kernel. A name may carry a target before it, and a version or a variant after it.
_COMPILERS = re.compile(
    r"([\w.-]+-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|ld|lld|ninja|objdump|nvcc|nvlink|ptxas|cuobjdump|nvdisasm|hipcc)"
    r"(-\w+|-[\d.]+|\.(lld|gold|bfd))?"
)
#: Packages that ship compilers, and nothing else that runs. Their tools are known by where they lie, under any name.
_COMPILER_PACKAGES = ("triton", "nvidia")
_GIT_QUERIES = {"rev-parse", "describe", "log", "show", "status", "diff", "version", "--version", "--show-current"}
_SHELLS = ("sh", "bash", "dash", "zsh")
#: Python's own flags, up to one that switches off PYTHONPATH or sitecustomize.
_PYTHON_WITHOUT_HOOKS = re.compile(r"(-[WX] ?\S+ |-[bBdOPqsuv]+ )*(?P<flag>-[bBdOPqsuv]*[EIS])")
_ASSIGNMENT = re.compile(r"\w+=")
_HARMLESS_REDIRECTION = re.compile(r"\d?>&\d|[\d&]?>\s*/dev/null")


def refusal(argv: Sequence[str], path: str | None = None) -> str | None:
    """Return why this program is not started, or None if it may be. `path` is the PATH that it is looked up in."""
    name = Path(argv[0]).name
    program = shutil.which(argv[0], path=path)
    if name in _SHELLS and len(argv) > 2 and argv[1] == "-c":
        return _shell_refusal(argv[2], path)
    if name == "env":
        return _command_refusal(argv[1:], path) if argv[1:] else None
    if re.fullmatch(r"(python|pypy)[\d.]*t?(\.exe)?", name) or program == sys.executable:
        without_hooks = _PYTHON_WITHOUT_HOOKS.match(shlex.join(argv[1:]))
        if without_hooks:
            flag = without_hooks["flag"]
            return f"Python ignores our hooks under {flag}, so it would train for real. Leave that flag out."
        return None
    if _HARMLESS.fullmatch(name) or (name == "git" and not _GIT_QUERIES.isdisjoint(argv)):
        return None
    if program is None and not Path(argv[0]).exists():
        return None  # It fails by itself.
    if program is not None and (_is_compiler(program) or _is_python_program(program)):
        return None
    shown = shlex.join(argv[:2] if name in _SHELLS else [name])
    return (
        f"`{shown}` is no Python program, so probes cannot keep it from training or from changing your files. "
        "Give probes the Python command that trains, or use the guard."
    )


def _is_compiler(program: str) -> bool:
    path = Path(program).absolute()
    if any(key.startswith("TRITON_") and value == program for key, value in os.environ.items()):
        return True
    for package in _COMPILER_PACKAGES:
        if any(path.is_relative_to(folder) for folder in getattr(sys.modules.get(package), "__path__", ())):
            return True
    return bool(_COMPILERS.fullmatch(path.name))


def _is_python_program(file: str) -> bool:
    with open(file, "rb") as content:
        # Where Python's path is too long for a first line, pip starts it from the second.
        return bool(re.match(rb"#![^\n]*python[\d.]*( -[uBO]+)?\s*\n|#!/bin/sh\n'''exec'", content.read(1024)))


def _shell_refusal(line: str, path: str | None) -> str | None:
    """Return why a line for `sh -c` is not run, or None if each of its commands may be."""
    one_line = _HARMLESS_REDIRECTION.sub(" ", line).replace("\n", ";")
    lexer = shlex.shlex(one_line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError as error:
        return f"probes cannot read a shell line that the run starts. {error}."
    if "`" in line or "$(" in line or any(word.startswith(("$", ">", "&>")) for word in words):
        return "probes cannot tell what a shell line with a redirection or a substitution would change."
    for is_operator, command in groupby(words, lambda word: not word.strip(";&|()")):
        if is_operator:
            continue
        reason = _command_refusal(list(command), path)
        if reason:
            return reason
    return None


def _command_refusal(words: Sequence[str], path: str | None) -> str | None:
    """Return why one command of a shell, with any variables that it sets, is not run."""
    settings = list(takewhile(lambda word: _ASSIGNMENT.match(word) or word in ("export", "exec"), words))
    rest = words[len(settings) :]
    may_reset = bool(rest) and (rest[0].startswith("-") or rest[0] in ("unset", "source", ".", "eval"))
    if may_reset or any(word.startswith("PYTHONPATH=") for word in settings):
        return "That command may reset PYTHONPATH, and with it our hooks. Set it before you run probes."
    return refusal(rest, path) if rest else None


def follow(config: LaunchConfig, hooks: ImportHooks) -> None:
    """Hand the config to every program that this process starts. In a dry run, refuse those that ignore them."""

    def with_config(original: Original, program: Any, argv: Any, env: Any, **options: Any) -> Any:
        env = {os.fsdecode(key): os.fsdecode(value) for key, value in (os.environ if env is None else env).items()}
        config.export_to(env)
        return original(program, argv, env, **options)

    def not_audited(original: Original, *args: Any) -> Any:
        config.export_to(os.environ)
        return original(*args)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "os.system":
            argv = ["sh", "-c", args[0]]
            environment = None
        elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
            argv = [args[0] or args[1][0], *args[1][1:]]
            environment = args[-1]
        else:
            return
        config.export_to(os.environ if environment is None else environment)
        if config.scratch is None:
            return
        path = os.pathsep.join(os.get_exec_path(environment))
        reason = refusal([os.fsdecode(word) for word in argv], path)
        if reason:
            config.post("refusals", reason)
            raise PermissionError(reason)

    sys.addaudithook(audit)
    for name in ("execve", "posix_spawn", "posix_spawnp"):  # These have read the environment before they are audited.
        if hasattr(os, name):
            wrap(os, name, with_config)
    hooks.wrap("multiprocessing.util:spawnv_passfds", not_audited)
