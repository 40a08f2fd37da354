"""Writing a report's files. Each is finished elsewhere and then moved, so none is ever half written."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..results import Record

#: Every figure that a report may hold. One left from an earlier report would contradict the new one.
FIGURES = ("leak", "attention", "tokens", "reach", "loss", "census", "lengths", "rows", "losses")
_FILES = ("report.json", "report.html", "summary.md", *(f"{name}.png" for name in FIGURES))
#: A record of up to this many bytes is written as it is. A larger one has its evidence stored compactly.
PLAIN_UP_TO = 500_000


def check_writable(folder: Path) -> None:
    """Fail before the work, not after it. Leaves nothing behind."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Pass another --out.") from error


def to_json(value: Any) -> str:
    """Strict JSON: NaN and infinity become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [finite(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), allow_nan=False, default=str)


def _ignore_in_git(folder: Path) -> None:
    """Keep a report, which may quote data, out of `git add .`. The user's own files and rules stay as they are."""
    rules = folder / ".gitignore"
    if rules.exists():
        return
    is_shared = any(path.name not in _FILES for path in folder.iterdir())
    patterns = [f"/{name}" for name in (*_FILES, rules.name)] if is_shared else ["*"]
    rules.write_text("\n".join(["# Written by probes. To commit a record, use git add -f.", *patterns, ""]))


def write_report(record: Record, folder: Path, *, with_json: bool = True) -> list[Path]:
    from .figures import figures_for, png
    from .markdown import markdown
    from .page import page
    from .storage import as_stored, restored

    text = to_json(restored(record))
    record = Record(json.loads(text))
    files = {f"{name}.png": png(figure) for name, figure in figures_for(record).items()}
    files |= {"report.html": page(record, files).encode(), "summary.md": markdown(record).encode()}
    if with_json:
        if len(text) > PLAIN_UP_TO:
            text = json.dumps(as_stored(record), separators=(",", ":"))
        files["report.json"] = text.encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        blocked = [name for name in files if (folder / name).is_dir()]
        if blocked:
            raise InputError(f"Cannot write {folder / blocked[0]}: it is a folder. Pass another --out.")
        _ignore_in_git(folder)
        stale = [folder / f"{name}.png" for name in FIGURES if f"{name}.png" not in files]
        replacing = with_json and (folder / "report.json").exists()
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as staging:
            for name, content in files.items():
                Path(staging, name).write_bytes(content)
            for name in files:
                Path(staging, name).replace(folder / name)
        for path in stale if replacing else ():
            path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Pass another --out.") from error
    return [folder / name for name in files]
