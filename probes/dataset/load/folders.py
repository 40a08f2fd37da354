"""Which files a folder or a pattern stands for, and which split each belongs to."""

import glob
import json
import os
import re
from pathlib import Path

from ...errors import InputError, quote
from ..account import Account
from .opening import COLUMNAR_KINDS, kind_of, uncompressed
from .request import SPLIT_WORDS, Request

#: Files about a dataset, by their name up to the first dot.
_ABOUT = {"readme", "license", "licence", "notice", "requirements", "config", "dataset_info", "dataset_infos"}
_SHARD = re.compile(r"(\w+)-\d{5}")


def split_named_by(path: Path) -> str | None:
    """`validation` for `dev/part-1.jsonl`, and `train_sft` for `train_sft-00000-of-00002.parquet`."""
    shard = _SHARD.match(path.name)
    if shard and (shard[1].partition("_")[0] in SPLIT_WORDS or path.parent == Path("data")):
        return shard[1]
    words = [re.sub("(set|data)$", "", word) for word in re.findall(r"[a-z]+", path.as_posix().casefold())]
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def matching_files(request: Request, account: Account) -> list[Path]:
    """All that the pattern matches, unless a split is asked for."""
    paths = sorted(Path(name) for name in glob.glob(request.name, recursive=True) if os.path.isfile(name))
    if not paths:
        raise InputError(f"There is no file {request.name}.")
    root = Path(os.path.commonpath([path.parent for path in paths]))
    files = [path for path in paths if kind_of(path) and not _is_about(path)] or paths
    if request.split:
        files = _of_one_split(files, root, request, account)
    _note(files, paths, root, account)
    return files


def files_in(folder: Path, request: Request, account: Account) -> list[Path]:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        files = _saved_files(folder, request, account)
        _note(files, files, folder, account)
        return files
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and not _is_hidden(path.relative_to(folder)))
    paths = [path for path in paths if not _is_about(path) and path.name != "state.json"]
    files = _without_notes([path for path in paths if kind_of(path)])
    if not files:
        raise InputError(f"{folder} holds no .jsonl, .json, .csv, .tsv, .txt, .parquet or .arrow file.")
    files = _of_one_split(files, folder, request, account)
    _refuse_copies(files, folder)
    _note(files, paths, folder, account)
    if any(kind_of(path) and not split_named_by(path.relative_to(folder)) for path in set(paths) - set(files)):
        account.warn(f"Some data files were not read. To choose the files, pass a pattern such as '{folder}/*.jsonl'.")
    return files


def _note(files: list[Path], found: list[Path], root: Path, account: Account) -> None:
    account.files = [str(path.relative_to(root)) for path in files]
    account.files_unread = [str(path.relative_to(root)) for path in sorted(set(found) - set(files))]


def _is_hidden(path: Path) -> bool:
    """Also our own reports, and the caches that `datasets` leaves beside its files."""
    return any(part.startswith((".", "__", "probes-report")) for part in path.parts) or path.match("cache-*.arrow")


def _is_about(path: Path) -> bool:
    return path.name.partition(".")[0].casefold() in _ABOUT and kind_of(path) in (None, ".txt", ".json")


def _without_notes(files: list[Path]) -> list[Path]:
    """A .txt file beside other data describes it, and so does a .json file beside Parquet or Arrow."""
    notes = (".txt", ".json") if any(kind_of(path) in COLUMNAR_KINDS for path in files) else (".txt",)
    return [path for path in files if kind_of(path) not in notes] or files


def _of_one_split(files: list[Path], root: Path, request: Request, account: Account) -> list[Path]:
    """Files that name no split are the training data, unless some file says that it is."""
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
    account.took_split(split := request.choose_split(splits), splits)
    return splits[split]


def _refuse_copies(files: list[Path], folder: Path) -> None:
    seen: dict[Path, Path] = {}
    for path in files:
        other = seen.setdefault(uncompressed(path).with_suffix(""), path)
        if other != path:
            raise InputError(
                f"{other.name} and {path.name} in {folder} may hold the same rows. "
                f"Name one file, or a pattern such as '{path.parent}/*{path.suffix}'."
            )


def _saved_files(folder: Path, request: Request, account: Account) -> list[Path]:
    """The files that `save_to_disk` wrote. Caches may lie beside them."""
    try:
        if (folder / "dataset_dict.json").exists():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            account.took_split(split := request.choose_split(splits), splits)
            folder = folder / split
        return [folder / each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the saved dataset {folder}. {quote(error)}") from error
