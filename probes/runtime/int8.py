"""bitsandbytes' int8 layers, which round their inputs as well as their weights."""

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn

from .state import replaced


def int8_states(model: nn.Module) -> list[Any]:
    """Return each int8 layer's settings and scales."""
    states = [vars(module).get("state") for module in model.modules()]
    return [state for state in states if hasattr(state, "SCB") and hasattr(state, "threshold")]


def without_outliers(model: nn.Module) -> ExitStack:
    """Run as with `llm_int8_threshold=0`, so that no column is kept in 16 bits."""
    with ExitStack() as stack:
        for state in int8_states(model):
            stack.enter_context(replaced(state, threshold=0.0))
        return stack.pop_all()


def float_products(model: nn.Module) -> AbstractContextManager[Any]:
    """Multiply by the same weights without rounding the inputs, as a finer pass needs."""
    return replaced(sys.modules["bitsandbytes"], matmul=_product) if int8_states(model) else nullcontext()


def _product(inputs: Tensor, _: Tensor, *, state: Any, bias: Tensor | None = None) -> Tensor:
    row_scales = state.SCB[:, None] / 127
    return nn.functional.linear(inputs, state.CB.to(inputs.dtype) * row_scales, bias)
