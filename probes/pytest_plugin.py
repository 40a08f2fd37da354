"""The `packing_probe` fixture. pytest loads this file in every run, so torch is imported only once it is used."""

import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .results import Report, Result


class PackingProbe:
    def examples(self, lengths: Sequence[int] = (11, 3, 21, 6), seed: int = 0) -> list[dict[str, Any]]:
        """Return random examples, each with `input_ids`, `labels` and `attention_mask`."""
        from .studies.collators import made_up_examples

        return made_up_examples(lengths, seed)

    def assert_isolated(self, *subject: Any, accept: Iterable[str] = (), **options: Any) -> "Result | Report":
        """Fail unless a collator, a trainer or a step keeps packed examples apart, or if it packs nothing.

            assert_isolated(collator, "llama")       # as probes.check_collator
            assert_isolated(trainer)                 # as probes.check_trainer
            assert_isolated(model, step, examples)   # as probes.check_step

        Each takes the options of that function, and returns what it returns.

        Args:
            accept: the codes of known findings, which then do not fail the test.
        """
        __tracebackhide__ = True
        from .report.text import is_packed
        from .results import IsolationError, Report
        from .studies.collators import not_accepted

        accept = [accept] if isinstance(accept, str) else list(accept)
        checked = _check(subject, options)
        results = checked.results if isinstance(checked, Report) else [checked]
        for result in results:
            codes = not_accepted(result, accept)
            if codes:
                message = f"Packed examples are not shown to be isolated.\n{result!r}"
                raise IsolationError(f"{message}\nNot accepted: {', '.join(codes)}.", result)
        if not any(map(is_packed, results)) and "not-packed" not in accept:
            message = 'No row held two examples, so this test cannot fail. Turn packing on, or accept "not-packed".'
            raise IsolationError(message, results[0])
        gone = sorted(set(accept) - {code for result in results for code in result.codes})
        if gone:
            warnings.warn(f"These findings are accepted, but no longer found: {', '.join(gone)}.", stacklevel=2)
        return checked


def _check(subject: tuple[Any, ...], options: dict[str, Any]) -> "Result | Report":
    """Run the check that these arguments are for."""
    __tracebackhide__ = True
    from torch import nn

    from .errors import InputError
    from .studies.collators import check_collator
    from .training.hf.trainer_check import check_trainer
    from .training.outside.check_step import check_step

    first = subject[0] if subject else None
    if "step" in options or (isinstance(first, nn.Module) and len(subject) > 1 and callable(subject[1])):
        return check_step(*subject, **options)
    if "trainer" in options or (hasattr(first, "training_step") and len(subject) == 1):
        return check_trainer(*subject, **options)
    if len(subject) > 2 or not (subject or "collator" in options):
        raise InputError("assert_isolated takes (collator, model), (trainer), or (model, step, examples).")
    return check_collator(*subject, **options)


@pytest.fixture
def packing_probe() -> PackingProbe:
    """Checks that a collator, a trainer or a training step keeps packed examples apart."""
    return PackingProbe()
