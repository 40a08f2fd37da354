"""The `packing_probe` fixture. pytest loads this file in every run, so torch is imported only once it is used."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .results import Result


class PackingProbe:
    def examples(self, lengths: Sequence[int] = (11, 3, 21, 6), seed: int = 0) -> list[dict[str, Any]]:
        """Return random examples, each with `input_ids`, `labels` and `attention_mask`."""
        from .studies.collators import made_up_examples

        return made_up_examples(lengths, seed)

    def assert_isolated(
        self,
        collator: Callable[..., Mapping[str, Any]],
        model: Any = "llama",
        *,
        accept: Iterable[str] = (),
        **options: Any,
    ) -> "Result":
        """Fail unless the collator keeps examples apart. Takes the options of `probes.check_collator`.

        Args:
            accept: the codes of known findings, which then do not fail the test.
        """
        __tracebackhide__ = True
        from .results import IsolationError
        from .studies.collators import check_collator, not_accepted

        accept = [accept] if isinstance(accept, str) else list(accept)
        result = check_collator(collator, model, **options)
        codes = not_accepted(result, accept)
        if codes:
            message = f"Packed examples are not shown to be isolated.\n{result!r}\nNot accepted: {', '.join(codes)}."
            raise IsolationError(message, result)
        gone = sorted(set(accept) - set(result.codes))
        if gone:
            warnings.warn(f"These findings are accepted, but no longer found: {', '.join(gone)}.", stacklevel=2)
        return result


@pytest.fixture
def packing_probe() -> PackingProbe:
    """Checks that a collator keeps packed examples apart, on a tiny twin of a model."""
    return PackingProbe()
