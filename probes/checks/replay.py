"""The control for a captured call: made again, it must give what it gave the first time."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..codes import finding
from ..errors import CannotProbe, quote
from ..evidence import Evidence
from ..layout.pytrees import tensors_in
from ..measures import probed, stand_in
from ..runtime.call import Call
from ..runtime.distributed.lockstep import together
from ..runtime.distributed.sharding import is_sharded, local
from ..runtime.runner import fresh
from ..runtime.state import accelerators, preserved

#: About this many values are kept of each output, and the first few of each weight.
_SAMPLE = 4096
_WEIGHT_SAMPLE = 256
#: Equal calls may differ by this many rounding steps of their coarsest dtype, and by this share whatever the dtype.
_STEPS = 4
_SHARE = 1e-3


@dataclass(frozen=True)
class Start:
    """What a real call began from, apart from its `State`."""

    weights: list[Any]
    grad: bool
    python: Any
    numpy: Any
    generators: dict[torch.device, Tensor]

    @classmethod
    def of(cls, model: nn.Module) -> "Start":
        generators = {device: torch.get_device_module(device).get_rng_state(device) for device in accelerators(model)}
        generators[torch.device("cpu")] = torch.get_rng_state()
        return cls(_weights(model), torch.is_grad_enabled(), random.getstate(), np.random.get_state(), generators)

    def rewind(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for device, state in self.generators.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def _weights(model: nn.Module) -> list[Any]:
    """Sample the weights, to tell whether an optimizer has stepped. A write to `.data` leaves the version alone."""
    if is_sharded(model):  # Its weights may have no memory just now.
        return [[]]
    tensors = [t for t in (*model.parameters(), *model.buffers()) if not t.is_meta and not t.is_inference()]
    plain = [t.detach() for t in tensors if type(t) in (nn.Parameter, Tensor) and t.is_contiguous()]
    return [[t._version for t in tensors], *(t.view(-1)[:_WEIGHT_SAMPLE].clone() for t in plain)]


def _equal(first: list[Any], second: list[Any]) -> bool:
    return first[0] == second[0] and all(map(torch.equal, first[1:], second[1:]))


def sample(output: Any) -> dict[str, Tensor]:
    floats = {path: local(tensor).detach() for path, tensor in tensors_in(output).items() if tensor.is_floating_point()}
    # An odd step does not keep to a few columns of a width that is a power of two.
    return {path: tensor.flatten()[:: tensor.numel() // _SAMPLE | 1].clone() for path, tensor in floats.items()}


def check_replay(call: Call, start: Start, real: dict[str, Tensor]) -> Evidence:
    if not _equal(start.weights, _weights(call.model)):
        used = "the weights and buffers as they are now, since they changed after the call"
        return Evidence.from_findings("replay", coverage=[stand_in("the captured call", used)])

    def again() -> dict[str, Tensor]:
        start.rewind()
        with preserved(call.model), torch.set_grad_enabled(start.grad), together("the replay"):
            return sample(call.invoke(fresh(call.batch)))

    def compare() -> Evidence:
        try:
            replayed = again()
            path = _first_unequal(call, replayed, real)
            if path is None:
                return Evidence.from_findings(
                    "replay", coverage=[probed("the captured call", "Repeating it gave the same outputs.")]
                )
            if _first_unequal(call, again(), replayed) is None:
                return _differs(f"gives another {path or 'output'}")
        except Exception as error:
            return _differs(f"fails ({quote(error)})")
        used = "another draw of its noise, which comes from a generator that cannot be rewound"
        return Evidence.from_findings("replay", coverage=[stand_in("the captured call", used)])

    try:
        return call.run_preserving_state(compare, trainable=True)
    except CannotProbe:  # The probes meet the same obstacle, and report it.
        return Evidence("replay", "skipped")


def _differs(how: str) -> Evidence:
    message = f"When repeated, the captured call {how}, so the probes would not test what really ran."
    fix = "Check while the hooks, patches and settings of the call are still in place."
    return Evidence.from_findings("replay", [finding("replay-differs", message, fix=fix)])


def _first_unequal(call: Call, new: dict[str, Tensor], old: dict[str, Tensor]) -> str | None:
    for path, wanted in old.items():
        if path not in new or new[path].shape != wanted.shape:
            return path
        step = max(torch.finfo(dtype).eps for dtype in (wanted.dtype, call.state.autocast or wanted.dtype))
        given, wanted = (values.cpu().double().nan_to_num(0, 0, 0) for values in (new[path], wanted))
        if (given - wanted).norm() > max(_STEPS * step, _SHARE) * wanted.norm():
            return path
    return None
