"""How much memory a probe will take, and how much there is."""

from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import InputError
from .introspect import setting

GIB = 2**30


def available_bytes(device: torch.device) -> int:
    """Return a GPU's free memory; on a CPU, the least that the machine, the container and the ulimit allow."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available]
    if hasattr(psutil, "RLIMIT_AS"):
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit = process.rlimit(kind)[0]
            if limit != psutil.RLIM_INFINITY:
                free.append(limit - taken)
    for path in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        cap = path.read_text().strip() if path.exists() else ""
        if cap.isdigit():
            free.append(int(cap) - used.rss)
    return max(min(free), 0)


def activation_bytes(config: Any, tokens: int, backend: str | None, dtype: torch.dtype) -> int:
    """Estimate what one forward pass over a row keeps for the backward passes."""
    layers = setting(config, "num_hidden_layers") or 1
    hidden = setting(config, "hidden_size") or 1
    heads = setting(config, "num_attention_heads") or 1
    inner = setting(config, "intermediate_size")
    if not isinstance(inner, int):
        inner = 4 * hidden
    attention_maps = 2 * heads if backend in ("eager", "flex_attention") else 1
    if "flash" in (backend or ""):
        attention_maps = 0
    return layers * tokens * (10 * hidden + 3 * inner + attention_maps * tokens) * dtype.itemsize


def refuse_if_too_large(needed: int, device: torch.device, what: str, advice: str) -> None:
    free = available_bytes(device)
    if needed > free:
        raise InputError(f"{what} needs about {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free. {advice}")
