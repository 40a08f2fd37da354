"""From what the user typed to a command line that can be started."""

import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ...errors import InputError, missing, quote
from ..adapters import FRAMEWORKS, Framework, trl
from .config import LaunchConfig

_SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")


def search_path() -> str:
    """Return PATH with our environment's programs first, whether or not it was activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


def environment_for(config: LaunchConfig) -> dict[str, str]:
    """Return the environment in which each Python process installs our hooks."""
    environment = os.environ | {"PATH": search_path()}
    config.export_to(environment)
    return environment


def command_line(words: Sequence[str]) -> list[str]:
    """Return the argv for `words`: a script, a program on PATH or, after -m, a module; and then its arguments."""
    if sys.platform == "win32":
        raise InputError(
            "This command cannot follow a run on Windows. Run it in WSL, or in your script call "
            "probes.check_trainer(trainer) or pass callbacks=[probes.PackingGuard()]."
        )
    first, *rest = words
    if first == "-m":
        if not rest:
            raise InputError("-m needs the name of a module.")
        return [sys.executable, *words]
    if first.lower().endswith((".yaml", ".yml")):
        raise InputError(f"{first} is a config, not a script. To check it: probes trainer --config {first}")
    notebook = _notebook_in(words)
    if notebook:
        raise InputError(
            f"{notebook} is a notebook, and only a script can be run. In the notebook, call "
            f"probes.check_trainer(trainer) before trainer.train(). Or make a script of it: "
            f"jupyter nbconvert --to script {shlex.quote(notebook)}"
        )
    if Path(first).is_file():
        if Path(first).suffix != ".py" and os.access(first, os.X_OK):
            return [os.path.abspath(first), *rest]
        interpreter = "bash" if first.endswith(_SHELL_SUFFIXES) else sys.executable
        return [interpreter, *words]
    program = shutil.which(first, path=search_path())
    if program:
        return [program, *rest]
    raise InputError(f"There is no script or folder {first}, and no program of that name.")


def _notebook_in(words: Sequence[str]) -> str | None:
    """Return the notebook that stands where the script should: first, or after `python`."""
    after_python = Path(words[0]).name.startswith("python")
    return next((word for word in words[: 2 if after_python else 1] if word.lower().endswith(".ipynb")), None)


def config_command(path: str) -> list[str]:
    """Return the command of the framework whose config this is."""
    adapter = whose_config(path)
    argv = adapter.command(path)
    if adapter is trl and find_spec("trl") is None:
        raise missing("trl", "trl")
    if argv[0] != "-m" and not shutil.which(argv[0], path=search_path()):
        raise InputError(
            f"{path} is a config for {adapter.NAME}, which is not installed here. Install probes in its environment."
        )
    return command_line(argv)


def whose_config(path: str) -> Framework:
    """Return the adapter of the one framework that recognises this YAML file."""
    import yaml

    if not Path(path).is_file():
        raise InputError(f"There is no config {path}.")
    try:
        settings = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the config {path}. {quote(error)}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. A config has one `name: value` on each line.")
    matches = [adapter for adapter in FRAMEWORKS if adapter.recognises(settings)]
    if len(matches) != 1:
        names = " or ".join(adapter.NAME for adapter in matches or FRAMEWORKS)
        raise InputError(
            f"Cannot tell whether {path} is a config for {names}. In place of --config, give the whole command, "
            f"as in: axolotl train {path}"
        )
    return matches[0]
