"""Running examples by themselves, as the model would get them if nothing were packed.

On a model of the user's own, an argument is kept if it does more than mark boundaries: a mask with a window or a bias,
one that alone makes the model causal, or positions that the model would not count for itself.
"""

from collections.abc import Callable, Iterator
from itertools import groupby

import torch
from torch import Tensor, nn

from ..errors import out_of_memory
from ..layout.block_masks import BlockMaskReader, block_masks_in
from ..layout.layout import Layout
from ..layout.masks import SquareMask, stray_cut
from ..layout.modes import SEPARATION_KEYS, Batch
from ..layout.roles import IGNORED, role, with_role
from ..layout.tree_marks import by_depth, counts_columns
from ..layout.trl_tree import tree_keys
from ..layout.unpack import alone, packing_arguments
from .media.unpacked_inputs import restored
from .passes import Conditions, Pass
from .runner import Runner
from .state import preserved

#: A change of less than this share of another, beside it, may be rounding.
_NOTICEABLE = 0.02
_STANDARD = (*SEPARATION_KEYS, "decoder_attention_mask", "decoder_position_ids")


class SoloRuns:
    """Builds and runs the batch of each example by itself.

    Packing arguments are left out, since even for one example they may select the path that is at fault.

    Each that the model cannot do without is rebuilt instead. It may then inherit a fault of the pack.
    """

    def __init__(self, runner: Runner, conditions: Conditions) -> None:
        self.runner = runner
        self.conditions = conditions
        self.layout = runner.call.layout
        self._outputs: dict[int, Pass] = {}
        call = runner.call
        arguments = packing_arguments(call.batch, call.layout)
        # transformers builds these for itself, whatever they held.
        standard: frozenset[str] = frozenset()
        if call.core is not None:
            standard = frozenset(call.batch.keys() & _STANDARD) | tree_keys(call.batch)
        #: What a packer lost, and the example would have by itself.
        self.restored = restored(call)
        self._packed_batch = call.batch | self.restored | _masks_by_depth(call.batch, call.layout)
        if "logits_to_keep" in arguments.unknown:  # Columns of the packed row.
            standard |= {"logits_to_keep"}
        self.left_out: frozenset[str] = frozenset()
        #: Those of `left_out` that the call insists on, and so gets as None.
        self._as_none: frozenset[str] = frozenset()
        self._leave_out(standard, lambda keys: True)
        if self.layout.is_tree:  # Whatever describes the tree, under any name, must go together.
            self._leave_out((arguments.marks | arguments.unknown) - standard, self._keeps_direction)
        self._leave_out(
            arguments.marks - standard - self.left_out, lambda keys: call.causal is None or self._keeps_direction(keys)
        )
        self._leave_out(arguments.masks - standard, self._keeps_direction)
        self._leave_out(arguments.positions - standard, self._counts_itself)
        for key in sorted(standard - self.left_out):  # A wrapper may need it only to hand it on.
            self._try_without(frozenset({key}), as_none=True)
        self.undivided = sorted(arguments.unknown - self.left_out)
        self.rebuilt = sorted(key for key in arguments.all - self.left_out if call.batch[key] is not None)

    def inherited_cut(self) -> tuple[str, int, int] | None:
        """Return a boundary inside an example that its solo run gets too, as (the mask's key, example, offset)."""
        for key, value in self._packed_batch.items():
            if key in self.left_out:
                continue
            masks: list[SquareMask | BlockMaskReader] = []
            masks += [BlockMaskReader(mask, self.layout) for mask in block_masks_in(value, self.layout)]
            if role(key, value, self.layout) == "square-mask":
                masks.append(SquareMask(value, self.layout))
            for mask in masks:
                cut = stray_cut(self.layout, mask.own_cells)
                if cut is not None:
                    return key, *cut
        return None

    def batch(self, example: int) -> Batch:
        return self._batch(example, self.left_out, self._as_none)

    def _batch(self, example: int, left_out: frozenset[str], as_none: frozenset[str]) -> Batch:
        single = alone(self._packed_batch, self.layout, self.layout.tokens[example], without=left_out)
        return single | dict.fromkeys(sorted(as_none))

    def layout_of(self, example: int) -> Layout:
        return Layout.single(self.layout.lengths[example])

    def output(self, example: int) -> Pass:
        """Return the example's outputs. Those of the shortest are kept from the trial of the arguments."""
        if example in self._outputs:
            return self._outputs[example]
        return self.runner.forward(self.batch(example), self.layout_of(example), conditions=self.conditions)

    def _leave_out(self, group: frozenset[str], is_harmless: Callable[[frozenset[str]], bool]) -> None:
        """Leave out the whole group of arguments, or else each of them that can go."""
        if not group or (is_harmless(group) and self._try_without(group)):
            return
        if len(group) > 1:
            for key in sorted(group):
                keys = (self.left_out & group) | {key}
                if is_harmless(keys):
                    self._try_without(keys)

    def _try_without(self, keys: frozenset[str], *, as_none: bool = False) -> bool:
        """Leave these arguments out too, if the shortest example runs without them."""
        shortest = self.layout.lengths.index(min(self.layout.lengths))
        none_keys = self._as_none | keys if as_none else self._as_none
        batch = self._batch(shortest, self.left_out | keys, none_keys)
        try:
            self._outputs[shortest] = self.runner.forward(batch, self.layout_of(shortest), conditions=self.conditions)
        except Exception as error:
            if out_of_memory(error):
                raise
            return False
        self.left_out |= keys
        self._as_none = none_keys
        return True

    def _keeps_direction(self, keys: frozenset[str]) -> bool:
        """Return whether the model looks the same way without these arguments.

        A mask, or the marks that it is built from, may be all that makes a model causal or look both ways.
        """
        try:
            looks_ahead = self._looks_ahead(keys)
            as_declared = self.runner.call.causal is (not looks_ahead)
            return as_declared or looks_ahead == self._looks_ahead(frozenset())
        except Exception:  # A model that needs them may raise anything.
            return False

    def _looks_ahead(self, without: frozenset[str]) -> bool:
        """Return whether the first half of the longest example moves when its second half is swapped."""
        runner = self.runner
        middle = len(self._longest) // 2
        swapped = runner.swaps.batch(self.layout.marked(self._longest[middle:]))
        before = self._run_longest(self._longest_of(runner.call.batch, without))
        after = self._run_longest(self._longest_of(swapped, without))
        moved = runner.output_diff(after, before)[0]
        return bool(middle and moved[:middle].max() > _NOTICEABLE * moved.max())

    def _counts_itself(self, keys: frozenset[str]) -> bool:
        """Return whether, given no positions, the model makes its own.

        Some go without, skipping a table or a rotation.
        """
        given = self._longest_of(self.runner.call.batch)
        model = self.runner.call.model
        used: list[nn.Module] = []
        zeroed = given | {key: torch.zeros_like(given[key]) for key in keys if isinstance(given[key], Tensor)}
        try:
            with preserved(model):
                for module in model.modules():
                    if module._parameters:
                        module.register_forward_hook(lambda called, *_: used.append(called))
                without_positions = self._run_longest({key: value for key, value in given.items() if key not in keys})
                used_without = set(used)
                with_positions = self._run_longest(given)
            with_zeros = self._run_longest(zeroed)
            gap_to_positions = float(self.runner.output_diff(without_positions, with_positions).max())
            gap_to_zeros = float(self.runner.output_diff(without_positions, with_zeros).max())
        except Exception:  # A model that needs them may raise anything.
            return False
        return used_without == set(used) and gap_to_zeros >= _NOTICEABLE * gap_to_positions

    @property
    def _longest(self) -> Tensor:
        return max(self.layout.tokens, key=len)

    def _longest_of(self, batch: Batch, without: frozenset[str] = frozenset()) -> Batch:
        return alone(batch, self.layout, self._longest, without=without)

    def _run_longest(self, batch: Batch) -> Pass:
        return self.runner.forward(batch, Layout.single(len(self._longest)), conditions=self.conditions)

    @property
    def can_stack(self) -> bool:
        """Whether examples can share a pass as right-padded rows. That takes a model known to allow it."""
        call = self.runner.call
        others = {key for key, ports in call.inputs.items() if any(port.has_owners for port in ports)}
        others -= {call.key, *self.left_out}
        only_labels = all(role(key, call.batch[key], call.layout) == "labels" for key in others)
        by_token = all(port.by_token for port in self.runner.ports)
        has_aux_inputs = bool(call.layout.aux_inputs or self.restored)
        return call.core is not None and not self.rebuilt and not has_aux_inputs and only_labels and by_token

    def stacked(self) -> Iterator[tuple[list[int], Tensor, Pass]]:
        """Yield the examples of each half-octave of lengths, their tokens as padded rows, and their outputs so."""
        call = self.runner.call
        lengths = self.layout.lengths
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        for _, group in groupby(order, key=lambda example: (lengths[example] ** 2).bit_length()):
            examples = list(group)
            singles = [self.batch(example) for example in examples]
            width = lengths[examples[-1]]
            layout = Layout.parse([[lengths[example]] for example in examples], (len(examples), width))
            batch = dict(singles[0])
            for key in batch:
                if isinstance(batch[key], Tensor) and call.inputs[key][0].is_plain:
                    batch[key] = torch.cat([_padded_with_last(single[key], width) for single in singles])
                if role(key, batch[key], layout) == "labels":
                    batch[key] = batch[key].masked_fill(~layout.real.to(batch[key].device), IGNORED)
            if not call.causal:
                batch["attention_mask"] = layout.real.long().to(call.tokens.device)
            output = self.runner.forward(batch, layout, conditions=self.conditions)
            tokens = torch.cat([_padded_with_last(self.layout.tokens[example][None], width) for example in examples])
            yield examples, tokens, output


def _masks_by_depth(batch: Batch, layout: Layout) -> Batch:
    """Return the masks of a tree that would hand a fault on to an example alone, as they would be without it."""
    if not layout.is_tree:
        return {}
    evened = {}
    for key, tensor in with_role(batch, "square-mask", layout).items():
        mask = SquareMask(tensor, layout)
        if counts_columns(mask, layout):
            evened[key] = by_depth(mask, layout).view_as(tensor)
    return evened


def _padded_with_last(value: Tensor, width: int) -> Tensor:
    return value[:, torch.arange(width).clamp(max=value.shape[1] - 1)]
