"""Writing a report's files. Each is finished elsewhere and then moved, so none is ever half written."""

import json
import math
import tempfile
from pathlib import Path

from ..errors import InputError
from ..results import Record

#: Every figure that a report may hold. One left from an earlier report would contradict the new one.
FIGURES = ("leak", "attention", "tokens", "reach", "loss", "census", "lengths", "rows", "losses", "watch")
_FILES = ("report.json", "report.html", "summary.md", *(f"{name}.png" for name in FIGURES))
#: A record of up to this many bytes is written as it is. A larger one has its evidence stored compactly.
PLAIN_UP_TO = 500_000


def check_writable(folder: Path) -> None:
    """Raise now if the report could not be written after the work. Leaves nothing behind."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise _unwritable(folder, error) from error


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {folder}: {error.strerror}. Pass another --out.")


def to_json(value: object) -> str:
    """Write strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite(value), allow_nan=False, default=str)


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _ignore_in_git(folder: Path) -> None:
    """Keep a report, which may quote data, out of `git add .`. The user's own files and rules stay as they are."""
    rules = folder / ".gitignore"
    if rules.exists():
        return
    is_shared = any(path.name not in _FILES for path in folder.iterdir())
    patterns = [f"/{name}" for name in (*_FILES, rules.name)] if is_shared else ["*"]
    rules.write_text("\n".join(["# Written by probes. To commit a record, use git add -f.", *patterns, ""]))


def write_report(
    record: Record, folder: Path, *, with_json: bool = True, drawn: dict[str, bytes] | None = None
) -> list[Path]:
    """Write the figures, the page, the summary and the record, and return their paths.

    `drawn` keeps the figures from one call to the next. Only the guard's timeline is then drawn again.
    """
    files = _build_files(record, {} if drawn is None else drawn, with_json=with_json)
    replaces_a_report = with_json and (folder / "report.json").exists()
    stale = [f"{name}.png" for name in FIGURES if replaces_a_report and f"{name}.png" not in files]
    return _put(files, folder, stale)


def update_report(record: Record, folder: Path) -> list[Path]:
    """Write only the summary and the record, which takes no drawing."""
    return _put(_build_files(record, None, with_json=True), folder, [])


def _put(files: dict[str, bytes], folder: Path, stale: list[str]) -> list[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in files:
            if (folder / name).is_dir():
                raise InputError(f"Cannot write {folder / name}: it is a folder. Pass another --out.")
        _ignore_in_git(folder)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as staging:
            for name, content in files.items():
                Path(staging, name).write_bytes(content)
            for name in files:
                Path(staging, name).replace(folder / name)
        for name in stale:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from error
    return [folder / name for name in files]


def _build_files(record: Record, images: dict[str, bytes] | None, *, with_json: bool) -> dict[str, bytes]:
    """Return each file's content by its name. All are drawn from the record as JSON gives it back.

    The figures are added to `images`. With None there are none, and no page.
    """
    from .figures import figures_for, png, watch_figures
    from .markdown import markdown
    from .page import page
    from .storage import as_stored, restored

    text = to_json(restored(record))
    record = Record(json.loads(text))
    files = {}
    if images is not None:
        figures = watch_figures(record) if images else figures_for(record)
        images.update({f"{name}.png": png(figure) for name, figure in figures.items()})
        files = images | {"report.html": page(record, images).encode()}
    files["summary.md"] = markdown(record).encode()
    if with_json:
        if len(text) > PLAIN_UP_TO:
            text = json.dumps(as_stored(record), separators=(",", ":"))
        files["report.json"] = text.encode()
    return files
