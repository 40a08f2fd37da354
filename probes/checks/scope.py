"""What a verdict speaks for: what stood in for the real thing, and what the passes reached."""

from collections.abc import Iterator

from ..codes import finding
from ..evidence import Evidence, numbered
from ..layout.media.placeholders import unfilled
from ..measures import Coverage, Measures, not_covered, probed, stand_in
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.kernels import is_standing_in, reference_kernel_entry
from ..runtime.media.unpacked_inputs import decoder_starts
from .options import Options
from .plans import NEAR
from .probe import ProbeState
from .table import PROBES

QUICK_SKIPS = [
    "leaks between examples that are an even number of places apart",
    "swapping tokens to see whether earlier ones depend on them",
    "seeing later tokens, except at one point in each example",
    *(probe.skipped_by_quick for probe in PROBES if probe.skipped_by_quick),
]


def set_up(call: Call, options: Options) -> Iterator[Evidence]:
    """Yield what is known before any pass."""
    stand_ins = list(_stand_ins(call))
    remarks = [finding("stand-in", f"Probed with {entry['note']}.") for entry in stand_ins]
    yield Evidence.from_findings("set-up", remarks, coverage=stand_ins)
    if call.layout.count < 2 and not options.known_unpacked:
        yield _noted("one-example", "The batch holds one example, so nothing could have leaked.")
    if introspect.setting(call.config, "output_router_logits") or call.batch.get("output_router_logits"):
        message = "An auxiliary routing loss is taken over the whole batch. It couples examples, packed or not."
        yield _noted("auxiliary-loss", message)
    carried = _carried_labels(call)
    if carried:
        message = f"The decoder's first token in {numbered(carried)} is the last label of the example before."
        yield _noted("crosses-boundary", message)
    yield from _missing_inputs(call)
    if options.quick:
        message = f"The quick check skipped: {'; '.join(QUICK_SKIPS)}."
        yield Evidence.from_findings(
            "set-up",
            [finding("quick", message)],
            measures=Measures(skipped=QUICK_SKIPS),
            coverage=[not_covered("what the quick check skips", message)],
        )


def _noted(code: str, message: str, fix: str | None = None) -> Evidence:
    return Evidence.from_findings("set-up", [finding(code, message, fix=fix)])


def _stand_ins(call: Call) -> Iterator[Coverage]:
    for note in getattr(call.core, "probes_stand_ins", ()):
        yield stand_in("the model", note)
    if is_standing_in(call.backend, call.tokens.device):
        yield reference_kernel_entry(str(call.backend))
    if call.is_compiled:
        yield stand_in("the compiled graph", "the model's own Python code in place of its compiled graph")


def _missing_inputs(call: Call) -> Iterator[Evidence]:
    """Name the inputs that were made before the call, or never made. They are the same in a solo run."""
    if call.source is not None and call.batch.get("encoder_outputs") is not None:
        note = "The batch holds its outputs. Give probes.check the source's input_ids, and a call= that encodes them."
        yield Evidence.from_findings("set-up", coverage=[not_covered("the encoder", note)])
    empty = unfilled(call.batch, call.layout)
    if call.tokens.is_floating_point() or not empty.any():
        return
    who = numbered(call.layout.examples_at(empty))
    message = f"The batch has no image, video or audio for the placeholders in {who}."
    if (empty & empty.roll(1, 1)).any():  # One by itself may be a word of the text.
        fix = "Have the collator pass on each example's pixel_values or the like, in the batch."
        yield _noted("placeholders-unfilled", message, fix)


def _carried_labels(call: Call) -> list[int]:
    """Return the examples whose decoder opens with the last label of the one before, unless that is special.

    A shift over the whole row does that.
    """
    right = decoder_starts(call)
    if not right:
        return []
    given, wanted = (ids.flatten()[call.layout.first_tokens].tolist() for ids in (call.tokens, right[call.key]))
    return [example for example, token in enumerate(given) if token != wanted[example] and token not in call.special]


def limits(state: ProbeState) -> Iterator[Evidence]:
    """Yield how far the passes reached, on a call in which they found nothing."""
    call = state.call
    measures = state.measures
    pairs = f"{measures['gradient_pairs']:,} by input gradient and {measures['swap_pairs']:,} by swapping tokens"
    yield Evidence.from_findings(
        "limits", coverage=[probed("pairs of examples", f"Of {call.layout.pairs:,} ordered pairs, {pairs}.")]
    )
    if call.layout.is_tree and not state.options.quick and not state.effort.swap.is_complete:
        note = (
            "Each example was compared with itself alone, which shows any that is more than rounding. Pass strict=True."
        )
        yield Evidence.from_findings("limits", coverage=[not_covered("faint leaks at the tree's deepest forks", note)])
    elif not state.options.quick and not state.effort.swap.is_complete:
        message = (
            f"Swapping tokens covered {measures['swap_pairs']:,} of {call.layout.pairs:,} ordered pairs of examples, "
            f"among them all that are up to {NEAR} places apart. For the rest, a leak with no gradient shows only if "
            "it is larger than rounding."
        )
        gap = not_covered("faint leaks with no gradient between some distant examples", message)
        fix = "Pass strict=True, or on the command line --strict."
        yield Evidence.from_findings(
            "limits",
            [finding("swap-coverage", message, fix=fix)],
            coverage=[gap],
        )
    if call.causal is None:
        message = "The model does not say whether it is causal, so it was not checked for tokens that see later tokens."
        fix = "Give probes.check, check_trainer or PackingGuard causal=True or causal=False."
        reason = finding("causality-undeclared", message, fix=fix)
        yield Evidence.from_findings("limits", [reason], coverage=[not_covered("seeing later tokens", message)])
    elif call.causal:
        yield Evidence.from_findings("limits", coverage=[_future(call, measures.get("future_cuts", []))])
    longest = max(call.layout.lengths)
    for setting, size in introspect.thresholds(call.config).items():
        if longest <= size and setting not in state.options.settled_thresholds:
            message = f"The longest example has {longest} tokens, so nothing past {setting}={size} was probed."
            gap = not_covered(f"examples longer than {setting}", message)
            yield Evidence.from_findings("limits", [finding("under-threshold", message)], coverage=[gap])


def _future(call: Call, cuts: list[list[int]]) -> Coverage:
    lengths = call.layout.lengths
    tested = {(example, cut) for one_pass in cuts for example, cut in enumerate(one_pass) if cut < lengths[example]}
    places = sum(lengths) - len(lengths)
    return probed("seeing later tokens", f"Tested at {len(tested):,} of {places:,} tokens, the edges of chunks first.")
