"""How the evidence of a large record is stored in report.json. Programs only see it restored.

"varlen": {"attention": {"same_as": "position-ids"}}    what an earlier result has under the same key
"heads": {"shape", "step", "codec", "span"}             per-head maps, whose cells are [start, end] of `head_maps`
"head_maps": {"data"}                                   beside `evidence`: all those cells, as one xz stream in base 85

Modes have much the same maps, so one stream is a fifth smaller than one for each.
"""

import base64
import copy
import json
import lzma
import zlib
from typing import Any

import numpy as np

from ..diagnosis.explain import maps
from . import legacy_codec

CODEC = "xz"
#: Attention is mostly noise, so a longer search for repeats takes three times as long and saves 6%.
_XZ_FILTERS = [{"id": lzma.FILTER_LZMA2, "mf": lzma.MF_HC4, "nice_len": 16, "lc": 4, "pb": 0}]
#: A part that is shorter than this, in characters, stays in place, where it is easier to read.
_SHARED_FROM = 800


def as_stored(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with repeated evidence stored once, and the per-head maps compressed."""
    if not record.get("evidence"):
        return record
    first_result_with: dict[tuple[str, str], str] = {}
    all_cells = bytearray()
    evidence: dict[str, dict[str, Any]] = {}
    for name, parts in record["evidence"].items():
        evidence[name] = dict(parts)
        for key, part in parts.items():
            text = json.dumps(part)
            first_result = first_result_with.setdefault((key, text), name)
            if first_result != name and len(text) >= _SHARED_FROM:
                evidence[name][key] = {"same_as": first_result}
            elif key == "attention" and "heads" in part:
                heads = part["heads"]
                start = len(all_cells)
                all_cells += maps.from_json(heads).tobytes()
                span = [start, len(all_cells)]
                stored = {"shape": heads["shape"], "step": heads["step"], "codec": CODEC, "span": span}
                evidence[name][key] = part | {"heads": stored}
    stored_record = {**record, "evidence": evidence}
    if all_cells:
        compressed = lzma.compress(all_cells, filters=_XZ_FILTERS)
        stored_record["head_maps"] = {"data": base64.b85encode(compressed).decode()}
    return stored_record


def restored(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with all its evidence in place. Raises ValueError if that is damaged."""
    if not record.get("evidence"):
        return record
    try:
        evidence = _StoredEvidence(record).restore()
    except (LookupError, RecursionError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"its evidence cannot be restored: {error!r}") from error
    restored_record = {**record, "evidence": evidence}
    restored_record.pop("head_maps", None)
    return restored_record


class _StoredEvidence:
    """Restores each part when it is first needed, since a tool may have sorted the file's keys."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.evidence = record["evidence"]
        self.restored_parts: dict[tuple[str, str], Any] = {}
        self.all_cells = b""
        if "head_maps" in record:
            self.all_cells = lzma.decompress(base64.b85decode(record["head_maps"]["data"]))

    def restore(self) -> dict[str, dict[str, Any]]:
        evidence = {}
        for name, parts in self.evidence.items():
            evidence[name] = {key: self._part(name, key) for key in parts}
        return evidence

    def _part(self, name: str, key: str) -> Any:
        if (name, key) not in self.restored_parts:
            part = self.evidence[name][key]
            if isinstance(part, dict) and set(part) == {"same_as"}:
                part = copy.deepcopy(self._part(part["same_as"], key))
            elif key == "attention" and "codec" in part.get("heads", {}):
                heads = part["heads"]
                part = part | {"heads": maps.to_json(self._cells(heads), heads["step"])}
            self.restored_parts[name, key] = part
        return self.restored_parts[name, key]

    def _cells(self, heads: dict[str, Any]) -> np.ndarray:
        shape = heads["shape"]
        if heads["codec"] == CODEC:
            start, end = heads["span"]
            return np.frombuffer(self.all_cells[start:end], np.uint8).reshape(shape)
        if heads["codec"] == legacy_codec.CODEC:
            similar = [maps.from_json(self._part(name, "attention")["heads"]) for name in heads["similar"]]
            return legacy_codec.decode(heads["parts"], shape, similar)
        raise ValueError(f"its maps are stored as {heads['codec']!r}, which needs a newer version of probes")
