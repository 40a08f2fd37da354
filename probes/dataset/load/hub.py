"""Rows out of a Hub dataset, or a folder that is laid out as one. `datasets` does the reading."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError, quote
from ..account import Account
from .request import LoadRequest, RawRows

if TYPE_CHECKING:
    import datasets


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Keep `datasets` quiet about work that is ours, not the user's."""
    import datasets

    were_enabled = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_enabled:
            datasets.enable_progress_bars()


def declares_configs(folder: Path) -> bool:
    """Return whether the folder's dataset card says which files make up its splits."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    front_matter = re.match(rb"\s*---(.*?)\n---", card.read_bytes(), re.DOTALL)
    return front_matter is not None and b"\nconfigs:" in front_matter[1]


def hub_rows(request: LoadRequest, account: Account) -> RawRows:
    """Stream the rows of one split."""
    try:
        with no_progress_bars():
            builder = _load_builder(request)
            splits = builder.as_streaming_dataset()
        account.config = builder.config.name
        split = request.take_split([str(name) for name in splits], account)
        files = (builder.config.data_files or {}).get(split, [])
        account.files = [_path_within(request.name, str(file)) for file in files]
        for number, row in enumerate(splits[split], 1):
            yield f"{request.name}, row {number}", row
    except InputError:
        raise
    except Exception as error:  # `datasets` passes on the errors of every reader and file system under it.
        hint = "" if Path(request.name).exists() else " It is no file or folder here, so it was taken for a Hub name."
        raise InputError(f"Cannot read the dataset {request.name}.{hint} {quote(error)}") from error


def _path_within(dataset: str, file: str) -> str:
    """Return a data file's path without the dataset's folder, or its address on the Hub."""
    file = file.removeprefix(f"{Path(dataset).resolve()}/")
    return re.sub(r"^hf://[^@]*@\w+/", "", file)


def _load_builder(request: LoadRequest) -> "datasets.DatasetBuilder":
    import datasets

    try:
        return datasets.load_dataset_builder(request.name, request.config)
    except ValueError as error:
        configs = datasets.get_dataset_config_names(request.name)
        if request.config in configs or (not request.config and len(configs) < 2):
            raise
        problem = f"has no config {request.config!r}" if request.config else "has several configs"
        raise InputError(f"{request.name} {problem}. Pass --dataset-config with one of {configs[:20]}.") from error
