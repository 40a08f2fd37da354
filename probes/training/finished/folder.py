"""Finding a run's files in its output folder.

The model at the top is checked, or else the latest checkpoint. `training_args.bin` gives the trainer and its settings;
`config.json` and `adapter_config.json` the model; those and the model card the versions; and a guard's
`probes/report.json` the versions, backend and collator, unless it has other packing settings.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...results import Report, read_record
from .saved_arguments import SavedArguments, read_arguments

ARGUMENTS = "training_args.bin"
#: Two saves that differ in any of these were packed differently.
PACKING = ("packing", "packing_strategy", "eval_packing", "padding_free", "max_length", "max_seq_length")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class FinishedRun:
    #: The trainer's `output_dir`.
    root: Path
    #: The folder of the saved model that is checked: `root`, or a checkpoint in it.
    saved: Path
    arguments: SavedArguments
    #: config.json and adapter_config.json. Each is empty where the file is absent.
    config: dict[str, Any]
    adapter: dict[str, Any]
    #: The model cards in `saved` and `root`.
    cards: str
    #: What a `PackingGuard` recorded, unless it is of other settings and so of another run.
    guard: Report | None
    #: The checkpoints whose packing settings are not those of `saved`.
    unlike: list[str]

    def packing(self) -> dict[str, Any]:
        """Return the saved settings that say how examples were packed."""
        return _packing(self.arguments)


def read_run(path: Path) -> FinishedRun:
    """Read an output folder, one of its checkpoints, or the training_args.bin of either."""
    folder = path.parent if path.is_file() else path
    try:
        saves = [folder] if path.is_file() else _saves(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    if not saves:
        raise InputError(
            f"{folder} holds no {ARGUMENTS}, and no checkpoint-N with one. Pass the output_dir of a Trainer that "
            "saved a model or a checkpoint, or else the training script."
        )
    saved = next(filter(_has_config, saves), saves[0])
    root = folder.resolve().parent if _CHECKPOINT.fullmatch(folder.resolve().name) else folder
    arguments = read_arguments(saved / ARGUMENTS)
    readmes = [_read_text(file) for file in (saved / "README.md", root / "README.md") if file.is_file()]
    return FinishedRun(
        root=root,
        saved=saved,
        arguments=arguments,
        config=_read_json(saved / "config.json"),
        adapter=_read_json(saved / "adapter_config.json"),
        cards="\n".join(text for text in readmes if "Framework versions" in text),
        guard=_guard_record(root, arguments),
        unlike=[other.name for other in saves if not _packs_alike(other, arguments)],
    )


def _saves(folder: Path) -> list[Path]:
    """Return the folders that hold saved arguments: this one, and then its checkpoints from the latest."""
    checkpoints = [child for child in folder.iterdir() if _CHECKPOINT.fullmatch(child.name)]
    checkpoints.sort(key=lambda child: int(child.name.removeprefix("checkpoint-")), reverse=True)
    return [save for save in (folder, *checkpoints) if (save / ARGUMENTS).is_file()]


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()


def _packing(arguments: SavedArguments) -> dict[str, Any]:
    return {name: arguments.values[name] for name in PACKING if name in arguments.values}


def _packs_alike(folder: Path, arguments: SavedArguments) -> bool:
    try:
        other = read_arguments(folder / ARGUMENTS)
    except InputError:  # The run was killed as it saved.
        return True
    return other.name == arguments.name and _packing(other) == _packing(arguments)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings.")
    return content


def _guard_record(root: Path, arguments: SavedArguments) -> Report | None:
    path = root / "probes" / "report.json"
    if not path.is_file():
        return None
    record = read_record(path)
    if record["kind"] != "trainer" or "run" in record["environment"]:
        return None
    recorded = record["environment"].get("packing", {})
    if any(recorded.get(name, value) != value for name, value in _packing(arguments).items()):
        return None
    return Report.from_dict(record)
