"""Every finding code, with its usual severity and what it says about the verdict. docs/findings.md explains each."""

from dataclasses import dataclass
from typing import Literal

from .results import Finding, Severity, Verdict

#: What a probe can have seen. `blind` is a probe that ran and could not tell.
Outcome = Literal["leaks", "differs", "refused", "blind", "skipped", "clean"]


@dataclass(frozen=True)
class Code:
    severity: Severity
    shows: Outcome = "clean"


ERROR = Code("error")
WARNING = Code("warning")
INFO = Code("info")
NO_ANSWER = Code("warning", "blind")

CODES = {
    # What was measured.
    "crosses-boundary": Code("error", "leaks"),
    "sees-future": Code("error", "leaks"),
    "differs-from-solo": Code("error", "differs"),
    "reads-padding": Code("error", "differs"),
    "one-output-a-row": Code("error", "differs"),
    "non-finite": Code("error", "blind"),
    "parameter-gradient-crosses": Code("error", "leaks"),
    "input-unlike-source": Code("error", "differs"),
    "labels-unshifted": Code("error", "differs"),
    # The loss.
    "loss-crosses-boundary": Code("error", "leaks"),
    "loss-wrong-offsets": Code("error", "leaks"),
    "loss-trains-other-tokens": Code("error", "differs"),
    "loss-on-padding": Code("error", "differs"),
    "gradients-differ": Code("error", "differs"),
    "loss-weights": WARNING,
    "loss-couples-examples": WARNING,
    "loss-unlike-source": WARNING,
    "loss-token-mean": INFO,
    "loss-gap": INFO,
    # Causes that another batch fixes.
    "no-boundaries": ERROR,
    "mask-hides-positions": ERROR,
    "cache-hides-positions": ERROR,
    "flash-needs-offsets": ERROR,
    "boundaries-ignored": ERROR,
    "positions-run-on": ERROR,
    "positions-start-wrong": ERROR,
    "mask-erases-window": ERROR,
    "padding-unmasked": ERROR,
    "input-misplaced": ERROR,
    "token-types-lost": ERROR,
    "mask-erases-image-block": ERROR,
    "image-blocks-misplaced": ERROR,
    "mrope-positions-flat": ERROR,
    "mrope-positions-wrong": ERROR,
    "mrope-text-row-missing": ERROR,
    "source-unmasked": ERROR,
    "source-mask-wrong": ERROR,
    "decoder-unmasked": ERROR,
    "decoder-start-lost": ERROR,
    "positions-not-depths": ERROR,
    "no-tree-mask": ERROR,
    "tree-keys-wrong": ERROR,
    # Causes in the model.
    "branch-loses-prefix": ERROR,
    "counts-columns": ERROR,
    "state-carried-over": ERROR,
    "leak-without-gradient": ERROR,
    "boundaries-lost": ERROR,
    "attention-ignores-boundaries": ERROR,
    "packed-path-differs": ERROR,
    "depends-on-row": ERROR,
    "side-inputs-mixed": ERROR,
    "batch-coupled": ERROR,
    "cause-unknown": ERROR,
    # The repair.
    "native-kernel": INFO,
    "repaired": WARNING,
    "repair-failed": WARNING,
    # The batch audit.
    "positions-disagree": WARNING,
    "mask-convention": WARNING,
    "mask-open-cells": WARNING,
    "mask-too-weak": ERROR,
    "mask-empty-rows": WARNING,
    "mask-hides-tokens": WARNING,
    "mask-hides-prefix": WARNING,
    "offsets-disagree": WARNING,
    "seq-idx-disagrees": WARNING,
    "row-past-context": ERROR,
    "labels-cross-boundary": ERROR,
    "labels-on-padding": ERROR,
    "eos-labels-lost": ERROR,
    "token-count": ERROR,
    # Why there is no answer.
    "model-refused": Code("warning", "refused"),
    "one-example": NO_ANSWER,
    "dead-gradient": NO_ANSWER,
    "dead-swap": NO_ANSWER,
    "swap-unclear": NO_ANSWER,
    "crossing-unclear": NO_ANSWER,
    "no-token-output": NO_ANSWER,
    "input-without-owner": NO_ANSWER,
    "placeholders-unfilled": NO_ANSWER,
    "solo-failed": NO_ANSWER,
    "solo-unclear": NO_ANSWER,
    "mask-cuts-example": NO_ANSWER,
    "no-floor": NO_ANSWER,
    "replay-differs": NO_ANSWER,
    "loss-not-probed": NO_ANSWER,
    "out-of-memory": NO_ANSWER,
    "probe-failed": NO_ANSWER,
    "cannot-probe": NO_ANSWER,
    "row-is-split": NO_ANSWER,
    "boundaries-unknown": NO_ANSWER,
    "looks-like-a-tree": NO_ANSWER,
    "not-judged": NO_ANSWER,
    "interrupted": NO_ANSWER,
    "not-covered": NO_ANSWER,
    # What a verdict covers.
    "under-threshold": WARNING,
    "causality-undeclared": WARNING,
    "head-not-probed": WARNING,
    "solo-coarse": WARNING,
    "explanation-failed": WARNING,
    "swap-noise": INFO,
    "rounding-crosses": INFO,
    "smaller-pass": WARNING,
    "swap-coverage": INFO,
    "swap-skipped": INFO,
    "quick": INFO,
    "stand-in": INFO,
    "auxiliary-loss": INFO,
    "crafted-batch": INFO,
    "same-computation": INFO,
    # Trainers and data.
    "separation": INFO,
    "not-packed": INFO,
    "boundaries-trusted": WARNING,
    "source-unusable": WARNING,
    "backend-fallback": WARNING,
    "eval-packed-differently": WARNING,
    "examples-truncated": WARNING,
    "examples-split": WARNING,
    "examples-untrained": WARNING,
    "examples-lost": ERROR,
    "examples-repeated": ERROR,
    "not-counted": INFO,
    "packs-little": WARNING,
    "which-batch": INFO,
    "worst-of-several": INFO,
    "sampled": INFO,
    # A finished run.
    "other-versions": NO_ANSWER,
    "versions-unknown": NO_ANSWER,
    "backend-unknown": NO_ANSWER,
    "run-not-recorded": NO_ANSWER,
    "several-runs": NO_ANSWER,
    "guard-did-not-pass": NO_ANSWER,
    "guard-passed": INFO,
    "symptoms": INFO,
}


def finding(
    code: str,
    message: str,
    *,
    severity: Severity | None = None,
    module: str | None = None,
    fix: str | None = None,
    tried: Verdict | None = None,
) -> Finding:
    """Build a finding of the table's severity, unless the case at hand is milder or graver."""
    usual = CODES[code].severity
    return Finding(code, severity or usual, message, module, fix, tried)
