"""How the evidence of a large record is stored in report.json. Programs only see it restored.

"varlen": {"attention": {"same_as": "position-ids"}}       what an earlier result has under the same key
"heads": {"shape", "step", "codec", "similar", "parts"}    per-head maps; `similar` names earlier results
"""

import copy
import json
import zlib
from typing import Any

import numpy as np

from ..diagnosis.explain import maps
from . import head_codec

CODEC = "predicted-1"
#: A part that is shorter than this, in characters, stays in place, where it is easier to read.
_SHARED_FROM = 800
#: How many earlier results' maps help to predict the next.
_SIMILAR = 2


def as_stored(record: dict[str, Any]) -> dict[str, Any]:
    if not record.get("evidence"):
        return record
    first_with: dict[tuple[str, str], str] = {}
    earlier_maps: dict[str, np.ndarray] = {}
    evidence: dict[str, dict[str, Any]] = {}
    for name, parts in record["evidence"].items():
        evidence[name] = dict(parts)
        for key, part in parts.items():
            text = json.dumps(part)
            if len(text) >= _SHARED_FROM and first_with.setdefault((key, text), name) != name:
                evidence[name][key] = {"same_as": first_with[key, text]}
            elif key == "attention" and "heads" in part:
                cells = maps.from_json(part["heads"])
                evidence[name][key] = part | {"heads": _stored_heads(part["heads"], cells, earlier_maps)}
                earlier_maps[name] = cells
    return {**record, "evidence": evidence}


def _stored_heads(plain: dict[str, Any], cells: np.ndarray, earlier: dict[str, np.ndarray]) -> dict[str, Any]:
    alike = [name for name in earlier if earlier[name].shape == cells.shape]
    similar = sorted(alike, key=lambda name: np.count_nonzero(earlier[name] != cells))[:_SIMILAR]
    parts = head_codec.compress(cells, [earlier[name] for name in similar])
    if sum(map(len, parts.values())) >= len(plain["data"]):
        return plain
    return {"shape": plain["shape"], "step": plain["step"], "codec": CODEC, "similar": similar, "parts": parts}


def restored(record: dict[str, Any]) -> dict[str, Any]:
    """The record with all its evidence in place. Raises ValueError if that is damaged."""
    if not record.get("evidence"):
        return record
    evidence = record["evidence"]
    done: dict[tuple[str, str], Any] = {}

    def part(name: str, key: str) -> Any:
        """A tool may have sorted the file's keys, so a part is restored when it is first needed."""
        if (name, key) not in done:
            value = evidence[name][key]
            if isinstance(value, dict) and set(value) == {"same_as"}:
                value = copy.deepcopy(part(value["same_as"], key))
            elif key == "attention" and "codec" in value.get("heads", {}):
                similar = [maps.from_json(part(other, key)["heads"]) for other in value["heads"]["similar"]]
                value = value | {"heads": _restored_heads(value["heads"], similar)}
            done[name, key] = value
        return done[name, key]

    try:
        return {**record, "evidence": {name: {key: part(name, key) for key in evidence[name]} for name in evidence}}
    except (LookupError, RecursionError, zlib.error) as error:
        raise ValueError(f"its evidence cannot be restored: {error!r}") from error


def _restored_heads(stored: dict[str, Any], similar: list[np.ndarray]) -> dict[str, Any]:
    if stored["codec"] != CODEC:
        raise ValueError(f"its maps are stored as {stored['codec']!r}, which needs a newer version of probes")
    return maps.to_json(head_codec.decompress(stored["parts"], stored["shape"], similar), stored["step"])
