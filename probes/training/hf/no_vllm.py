"""Building TRL's `AsyncGRPOTrainer` where there is no vLLM, so that its step can be checked."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from ...errors import InputError
from ...runtime.state import replaced
from ...runtime.tree_attention import MODULE


class NoServer:
    """Takes the place of the vLLM client, the weight transfer and the rollout worker. It contacts nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.rollout_buffer: queue.Queue[Any] = queue.Queue()
        self.metrics_queue: queue.Queue[Any] = queue.Queue()
        self.token_allowance = SimpleNamespace(value=0)
        self._loop_kwargs: dict[str, Any] = {}

    def get_max_model_len(self) -> int:
        """Return 0, which leaves the token budget unset."""
        return 0

    def _refuse(self, *args: Any) -> None:
        raise InputError("This trainer was built under probes.without_vllm(), so it can be checked, but not trained.")

    def _nothing(self, *args: Any) -> None:
        pass

    init_weight_transfer = pause = start = check_health = _refuse
    wait_for_server_ready = stop = destroy = _nothing


@contextmanager
def without_vllm() -> Iterator[None]:
    """Let an `AsyncGRPOTrainer` be built in the block with no vLLM installed, and no server. It cannot train.

    with probes.without_vllm():
        trainer = AsyncGRPOTrainer(model, reward, args, prompts)
    probes.check_trainer(trainer, source=rollouts)
    """
    try:
        module = import_module(MODULE)
    except ImportError as error:
        raise InputError(f"without_vllm is for the AsyncGRPOTrainer of TRL 1.21 or later. {error}") from error
    clients = dict.fromkeys(("AsyncVLLMClient", "WeightTransferClient", "AsyncRolloutWorker"), NoServer)
    with (
        replaced(module, **clients, get_peak_flops_per_device=lambda *_: None),  # That asks CUDA, also on a CPU.
        replaced(module.AsyncGRPOTrainer, _init_lora_sync=lambda *_: False),
    ):
        yield
