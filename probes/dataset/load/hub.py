"""Rows out of a Hub dataset, or a folder that is laid out as one. `datasets` does the reading."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import InputError, quote
from ..account import Account
from .request import NumberedRows, Request


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Keep `datasets` quiet about work that is ours, not the user's."""
    import datasets

    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()


def declares_configs(folder: Path) -> bool:
    """Whether the folder's dataset card says which files make up its splits."""
    card = folder / "README.md"
    front = re.match(rb"\s*---(.*?)\n---", card.read_bytes(), re.S) if card.is_file() else None
    return front is not None and b"\nconfigs:" in front[1]


def hub_rows(request: Request, account: Account) -> NumberedRows:
    try:
        with no_progress_bars():
            builder = _builder(request)
            splits = builder.as_streaming_dataset()
        account.config = builder.config.name
        account.took_split(split := request.choose_split(list(map(str, splits))), list(map(str, splits)))
        root = f"{Path(request.name).resolve()}/"
        files = (builder.config.data_files or {}).get(split, [])
        account.files = [re.sub(r"^hf://[^@]*@\w+/", "", str(file).removeprefix(root)) for file in files]
        for number, row in enumerate(splits[split], 1):
            yield f"{request.name}, row {number}", row
    except InputError:
        raise
    except Exception as error:
        kind = "" if Path(request.name).exists() else " It is no file or folder here, so it was taken for a Hub name."
        raise InputError(f"Cannot read the dataset {request.name}.{kind} {quote(error)}") from error


def _builder(request: Request) -> Any:
    import datasets

    try:
        return datasets.load_dataset_builder(request.name, request.config)
    except ValueError as error:
        configs = datasets.get_dataset_config_names(request.name)
        if request.config in configs or (not request.config and len(configs) < 2):
            raise
        problem = f"has no config {request.config!r}" if request.config else "has several configs"
        raise InputError(f"{request.name} {problem}. Pass --dataset-config with one of {configs[:20]}.") from error
