"""Catches, misses and false alarms on the planted faults: the usual check of logits against ours.

Each distinct set-up counts once, and a check that gives no answer has neither caught nor passed it.
"""

import warnings
from collections import defaultdict

import torch
import transformers

import probes
from fixtures.faults.table import FAULTS, distinct_clean
from probes.layout.modes import SEPARATION_KEYS
from probes.layout.pytrees import tensors_in
from probes.layout.unpack import alone
from probes.runtime.build_call import new_call

TOLERANCE = 0.0078
ALARM, PASS, NO_ANSWER = "alarm", "pass", "no answer"


def usual_check(model, batch, lengths):
    """True if packed and solo logits differ by more than the tolerance. As people run it: eval, no gradients."""
    call = new_call(model, batch, lengths)
    without = SEPARATION_KEYS if call.core is not None else ()

    def logits(batch):
        outputs = [tensor for tensor in tensors_in(model(**batch)).values() if tensor.ndim]
        return outputs[0].flatten(0, 1).float()

    @torch.no_grad()
    def differs():
        model.eval()
        packed = logits(batch)
        gaps = (packed[at] - logits(alone(batch, call.layout, at, without=without)) for at in call.layout.tokens)
        return not all(gap.abs().max() <= TOLERANCE for gap in gaps)

    return call.run_preserving_state(differs)


def usual(setup):
    try:
        return ALARM if usual_check(setup.model, setup.batch, setup.lengths) else PASS
    except (IndexError, RuntimeError):  # The outputs have no entry a token, or the model refused.
        return NO_ANSWER


def ours(setup, quick=False):
    result = probes.check(setup.model, setup.batch, setup.lengths, **setup.options, quick=quick, diagnose=False)
    if result.verdict in ("inconclusive", "unsupported"):
        return NO_ANSWER
    return ALARM if result.status else PASS


CHECKS = {f"Logits within {TOLERANCE}": usual, "`check`": ours, "`quick=True`": lambda setup: ours(setup, True)}


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    groups = {"Faulty": (FAULTS, True), "Clean": (distinct_clean(), False)}
    print("| Set-ups | Check | Alarm | Passed | No answer |\n|---|---|---|---|---|")
    wrong = []
    for title, (cases, fault) in groups.items():
        for name, run in CHECKS.items():
            outcomes = defaultdict(list)
            for case in cases:
                outcomes[run(case.build(fault))].append(case.name)
            counts = " | ".join(str(len(outcomes[outcome])) for outcome in (ALARM, PASS, NO_ANSWER))
            print(f"| {len(cases)} {title.lower()} | {name} | {counts} |")
            for outcome in (PASS if fault else ALARM, NO_ANSWER):
                if outcomes[outcome]:
                    wrong.append(f"{title}, {name}, {outcome}: {'; '.join(outcomes[outcome])}")
    print("", *wrong, sep="\n")


if __name__ == "__main__":
    main()
