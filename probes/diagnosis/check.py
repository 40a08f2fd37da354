"""`check` and `assert_isolated`: from a model and a batch to a result."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ..errors import CannotProbe, quote
from ..evidence.audit import audit_batch
from ..evidence.labels import audit_labels
from ..models import anatomy
from ..models.subject import Call, Subject
from ..packing.layout import Lengths
from ..results import Finding, Result
from . import explain as explanations
from .causes import Trials, find_causes, fingerprint
from .locate import locate
from .pairs import Pairs, find_pairs
from .verdict import Judgement, judge, numbered

QUICK_SKIPS = [
    "gradient and swap for examples an even number of places apart",
    "swap for future leaks",
    "all but one random cut of each example",
]


def check(
    model: nn.Module,
    batch: Mapping[str, Any],
    lengths: Lengths,
    *,
    causal: bool | None = None,
    embedding: nn.Module | str | None = None,
    call: Call | None = None,
    tokenizer: Any = None,
    keep_tokens: Iterable[int] = (),
    quick: bool = False,
    diagnose: bool = True,
    explain: bool = False,
    seed: int = 0,
    name: str = "batch",
) -> Result:
    """Can one example of this batch affect another, on this model as it stands?

    Args:
        batch: the forward's keyword arguments, as they are.
        lengths: each row's example lengths, such as [[9, 6, 11], [4, 12]]; a flat list is one row, and
            tokens past the sum are padding. Or a [rows, tokens] tensor of example numbers, -1 for padding.
        causal: whether later tokens must stay unseen. By default, what the head and config declare.
        embedding: the module that embeds the tokens, or its name, if the model does not declare one.
        call: `call(model, batch)` in place of `model(**batch)`. It returns one vector a token.
        tokenizer: gives the special tokens, and the text for the figures.
        keep_tokens: further ids that swap must leave in place.
        quick: test neighbours only. The result lists what was skipped.
        diagnose: on a bad verdict, find the pairs, the modules and the cause, and try the fix.
        explain: also gather attention maps and influence, for the figures.
    """
    options = {"embedding": embedding, "call": call, "tokenizer": tokenizer, "keep_tokens": keep_tokens}
    subject = Subject(model, batch, lengths, causal=causal, seed=seed, **options)
    return examine(subject, name, quick=quick, diagnose=diagnose, explain=explain)


def assert_isolated(model: nn.Module, batch: Mapping[str, Any], lengths: Lengths, **options: Any) -> Result:
    """Raise AssertionError unless `check` gives `isolated` with no finding of severity `error`."""
    __tracebackhide__ = True
    result = check(model, batch, lengths, **options)
    if result.status:
        raise AssertionError(f"Packed examples are not shown to be isolated.\n{result!r}")
    return result


@dataclass
class Shared:
    """What one batch of a survey leaves for the next. Verdicts are never shared between unequal batches."""

    trials: Trials = field(default_factory=dict)
    #: The figures' data, by verdict and output. Modes that give the same bits have the same figures.
    figures: dict[tuple[str, str], Result] = field(default_factory=dict)


def examine(
    subject: Subject,
    name: str,
    *,
    quick: bool = False,
    diagnose: bool = True,
    try_fixes: bool = True,
    explain: bool = False,
    whole_step: bool = True,
    shared: Shared | None = None,
) -> Result:
    """Everything that is known about one subject."""
    shared = shared or Shared()
    pairs, modules, causes, trouble = None, [], [], []
    try:
        with subject.probing():
            audit = [*audit_batch(subject), *audit_labels(subject, whole_step=whole_step)]
            found = judge(subject, quick=quick)
            result = Result(name, found.verdict, [], described(subject) | found.measures)
            shared.trials[fingerprint(subject.batch)] = found.verdict
            try:
                if diagnose and found.verdict in ("leaks", "differs"):
                    modules = locate(subject, found)
                    if try_fixes:
                        pairs = find_pairs(subject, found) if found.gradient.crossed or found.swap.crossed else None
                        causes = find_causes(subject, found, audit, modules, shared.trials, quick)
                explanations.add_pairs(subject, result, pairs)
                if explain and found.verdict in ("leaks", "differs", "isolated"):
                    key = (found.verdict, fingerprint({"output": found.output}))
                    if key not in shared.figures:
                        shared.figures[key] = explanations.figures(subject, found.verdict, pairs)
                    result.measures |= shared.figures[key].measures
                    result.evidence |= shared.figures[key].evidence
            except Exception as error:
                message = f"The verdict stands, but its explanation is incomplete. {quote(error)}"
                trouble = [Finding("explanation-failed", "warning", message)]
    except CannotProbe as reason:
        return Result(name, "inconclusive", [Finding("cannot-probe", "warning", str(reason))], described(subject))

    where = [subject.names[module] for module in modules]
    headline = [*_leak_findings(subject, found, pairs), *found.findings]
    headline = [replace(f, module=where[0]) if where and f.severity == "error" else f for f in headline]
    # An audit finding that turned out to be the cause is told once, with its fix.
    told = {finding.code: finding.message for finding in audit}
    causes = [replace(f, message=told.get(f.code, f.message)) for f in causes]
    audit = [finding for finding in audit if finding.code not in {cause.code for cause in causes}]
    findings = [*headline, *causes, *audit, *trouble, *_coverage(subject, found, quick)]
    result.findings = sorted(findings, key=lambda finding: ("error", "warning", "info").index(finding.severity))
    result.measures |= {"modules": where, "stand_ins": list(dict.fromkeys(subject.stand_ins))}
    result.measures |= {"dtype": str(subject.dtype).removeprefix("torch."), "skipped": QUICK_SKIPS * quick}
    return result


def described(subject: Subject) -> dict[str, Any]:
    layout = subject.layout
    return {
        "examples": layout.count,
        "tokens": sum(layout.lengths),
        "shape": list(layout.shape),
        "lengths": layout.row_lengths,
        "arguments": sorted(key for key, value in subject.batch.items() if value is not None),
        "backend": subject.backend,
        "training": subject.model.training,
        "causal": subject.causal,
    }


def _leak_findings(subject: Subject, found: Judgement, pairs: Pairs | None) -> Iterator[Finding]:
    if pairs is not None:
        sources = numbered([source for reader, source in pairs.leaking if reader == pairs.reader] or [pairs.source])
        size = f"swapping their tokens moves its outputs by up to {percent(found.swap.largest)}"
        if pairs.share is not None:
            size = f"{percent(pairs.share)} of its gradient lands there"
        yield Finding("crosses-boundary", "error", f"Example {pairs.reader + 1} reads {sources}: {size}.")
    elif found.gradient.crossed or found.swap.crossed:
        yield Finding("crosses-boundary", "error", "Some example's outputs depend on another's tokens.")
    if found.gradient.future or found.swap.future:
        share = found.gradient.future_share
        size = f": {percent(share)} of the gradient lands past the cut" if share else ", by a path with no gradient"
        yield Finding("sees-future", "error", f"Tokens of a causal model depend on later tokens{size}.")


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{share:.1e}"


def _coverage(subject: Subject, found: Judgement, quick: bool) -> Iterator[Finding]:
    """What the verdict does not speak for."""
    for stand_in in dict.fromkeys(subject.stand_ins):
        yield Finding("stand-in", "info", f"Probed with {stand_in}.")
    if subject.tap.has_aux_loss or anatomy.setting(subject.config, "output_router_logits"):
        message = "An auxiliary routing loss is taken over the whole batch. It couples examples, packed or not."
        yield Finding("auxiliary-loss", "info", message)
    if quick:
        yield Finding("quick", "info", f"The quick check skipped: {'; '.join(QUICK_SKIPS)}.")
    if found.verdict != "isolated":
        return
    if not quick and found.measures["swap_pairs"] < found.measures["pairs"]:
        message = (
            f"The gradient probe covered all {found.measures['pairs']:,} ordered pairs. "
            f"Swap covered {found.measures['swap_pairs']:,}, among them all that are up to five places apart."
        )
        yield Finding("swap-coverage", "info", message)
    if not subject.tap.returns_tokens and not subject.standard:
        message = "The model returns nothing for each token, so what its own forward does last was not probed."
        yield Finding("head-not-probed", "warning", message, fix="Pass call= to return one vector a token.")
    if subject.causal is None:
        message = "The model does not say whether it is causal, so future leaks were not sought."
        yield Finding("causality-undeclared", "warning", message, fix="Pass causal=True or causal=False.")
    longest = max(subject.layout.lengths)
    for setting, size in anatomy.thresholds(subject.config).items():
        if longest <= size:
            message = f"The longest example has {longest} tokens, so nothing past {setting}={size} was probed."
            yield Finding("under-threshold", "warning", message)
