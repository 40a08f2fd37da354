"""Which files a folder or a pattern stands for, and which split each belongs to.

A word in a file's path names its split: `train`, `validation` (or `valid`, `val`, `dev`), `eval` or `test`. `--split`
also takes a file's or a subfolder's name. A pattern is divided only with `--split`. Two files that differ only by their
ending are refused, since they may hold the same rows.
"""

import glob
import json
import os
import re
from pathlib import Path

from ...errors import InputError, quote
from ..account import Account
from .opening import COLUMNAR_KINDS, kind_of, uncompressed
from .request import SPLIT_WORDS, LoadRequest

#: Files about a dataset, by their name up to the first dot.
_METADATA_NAMES = {"readme", "license", "licence", "notice", "requirements", "config", "dataset_info", "dataset_infos"}
_SHARD = re.compile(r"(\w+)-\d{5}")


def split_named_by(path: Path) -> str | None:
    """Return `validation` for `dev/part-1.jsonl`, and `train_sft` for `train_sft-00000-of-00002.parquet`."""
    shard = _SHARD.match(path.name)
    if shard:
        split = shard[1]
        if split.partition("_")[0] in SPLIT_WORDS or path.parent == Path("data"):
            return split
    for word in re.findall(r"[a-z]+", path.as_posix().casefold()):
        stem = re.sub("(set|data)$", "", word)
        if stem in SPLIT_WORDS:
            return SPLIT_WORDS[stem]
    return None


def matching_files(request: LoadRequest, account: Account) -> list[Path]:
    """Return all the data files that a pattern matches, or those of the split that was asked for."""
    paths = sorted(Path(name) for name in glob.glob(request.name, recursive=True) if os.path.isfile(name))
    if not paths:
        raise InputError(f"There is no file {request.name}.")
    root = Path(os.path.commonpath([path.parent for path in paths]))
    files = [path for path in paths if kind_of(path) and not _is_metadata(path)] or paths
    if request.split:
        files = _files_of_split(files, root, request, account)
    _note_files(files, paths, root, account)
    return files


def files_in(folder: Path, request: LoadRequest, account: Account) -> list[Path]:
    """Return the data files of one split, in a folder and below it."""
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        files = _saved_files(folder, request, account)
        _note_files(files, files, folder, account)
        return files
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and not _is_hidden(path.relative_to(folder)))
    paths = [path for path in paths if not _is_metadata(path) and path.name != "state.json"]
    data_files = [path for path in paths if kind_of(path)]
    if not data_files:
        raise InputError(f"{folder} holds no .jsonl, .json, .csv, .tsv, .txt, .parquet or .arrow file.")
    files = _files_of_split(_without_notes(data_files), folder, request, account)
    _refuse_copies(files, folder)
    _note_files(files, paths, folder, account)
    unread = set(data_files) - set(files)
    if any(split_named_by(path.relative_to(folder)) is None for path in unread):
        account.warn(f"Some data files were not read. To choose the files, pass a pattern such as '{folder}/*.jsonl'.")
    return files


def _note_files(files: list[Path], candidates: list[Path], root: Path, account: Account) -> None:
    unread = sorted(set(candidates) - set(files))
    account.files = [str(path.relative_to(root)) for path in files]
    account.files_unread = [str(path.relative_to(root)) for path in unread]


def _is_hidden(path: Path) -> bool:
    """Return whether a file is hidden, in one of our own reports, or a cache that `datasets` left."""
    return any(part.startswith((".", "__", "probes-report")) for part in path.parts) or path.match("cache-*.arrow")


def _is_metadata(path: Path) -> bool:
    stem = path.name.partition(".")[0].casefold()
    return stem in _METADATA_NAMES and kind_of(path) in (None, ".txt", ".json")


def _without_notes(files: list[Path]) -> list[Path]:
    """Leave out the files that describe the data: .txt beside any other kind, and .json beside Parquet or Arrow."""
    note_kinds = [".txt"]
    if any(kind_of(path) in COLUMNAR_KINDS for path in files):
        note_kinds.append(".json")
    return [path for path in files if kind_of(path) not in note_kinds] or files


def _files_of_split(files: list[Path], root: Path, request: LoadRequest, account: Account) -> list[Path]:
    """Return the files of one split. Those that name no split are the training data, unless another says it is."""
    splits: dict[str, list[Path]] = {}
    unnamed = []
    for path in files:
        relative = path.relative_to(root)
        is_asked_for = request.split in (*relative.parent.parts, relative.name.partition(".")[0])
        split = request.split if is_asked_for else split_named_by(relative)
        if split:
            splits.setdefault(split, []).append(path)
        else:
            unnamed.append(path)
    if not splits:
        return files
    if unnamed and not any(split.startswith("train") for split in splits):
        splits["train"] = unnamed
    return splits[request.take_split(splits, account)]


def _refuse_copies(files: list[Path], folder: Path) -> None:
    """Raise if two files differ only by their endings."""
    first_by_stem: dict[Path, Path] = {}
    for path in files:
        first = first_by_stem.setdefault(uncompressed(path).with_suffix(""), path)
        if first != path:
            raise InputError(
                f"{first.name} and {path.name} in {folder} may hold the same rows. "
                f"Name one file, or a pattern such as '{path.parent}/*{path.suffix}'."
            )


def _saved_files(folder: Path, request: LoadRequest, account: Account) -> list[Path]:
    """Return the files that `save_to_disk` wrote. Caches may lie beside them."""
    try:
        if (folder / "dataset_dict.json").exists():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            folder = folder / request.take_split(splits, account)
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / entry["filename"] for entry in state["_data_files"]]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the saved dataset {folder}. {quote(error)}") from error
