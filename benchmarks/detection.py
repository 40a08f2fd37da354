"""Catches and false alarms on the planted faults: the usual check of logits against ours."""

import warnings

import torch
import transformers

import probes
from fixtures.cases import CLEAN, FAULTS
from probes.models.kernels import reference_kernels
from probes.models.state import preserved
from probes.models.subject import Subject
from probes.packing.roles import alone

TOLERANCE = 0.0078


def usual_check(model, batch, lengths):
    """True if packed and solo logits differ by more than the tolerance. As people run it: eval, no gradients."""
    subject = Subject(model, batch, lengths)

    def logits(batch):
        output = model(**batch)
        return getattr(output, "logits", output).flatten(0, 1).float()

    with preserved(model), torch.no_grad(), reference_kernels(subject.backend, subject.tokens.device):
        model.eval()
        packed = logits(batch)
        for example, tokens in enumerate(subject.layout.tokens):
            single = alone(batch, subject.layout, example, drop=subject.core is not None)
            if not (packed[tokens] - logits(single)).abs().max() <= TOLERANCE:
                return True
    return False


def alarms(case, fault):
    setup = case.build(fault)
    arguments = (setup.model, setup.batch, setup.lengths)
    try:
        usual = usual_check(*arguments)
    except IndexError:  # A crash is an alarm too.
        usual = True
    ours = [probes.check(*arguments, **setup.options, quick=quick, diagnose=False) for quick in (False, True)]
    return [usual, *(result.status != 0 for result in ours)]


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    groups = {
        "Leaks caught": [(case, True) for case in FAULTS if case.verdict == "leaks"],
        "Differences caught": [(case, True) for case in FAULTS if case.verdict == "differs"],
        "Other faults caught": [(case, True) for case in FAULTS if case.verdict not in ("leaks", "differs")],
        "False alarms": [(case, False) for case in FAULTS + CLEAN],
    }
    print(f"| | Cases | Logits within {TOLERANCE} | `check` | `quick=True` |\n|---|---|---|---|---|")
    wrong = []
    for title, cases in groups.items():
        found = [alarms(*case) for case in cases]
        print(f"| {title} | {len(cases)} |", " | ".join(str(sum(column)) for column in zip(*found, strict=True)), "|")
        for index, name in ((0, "usual"), (2, "quick")):
            names = [case.name for (case, fault), row in zip(cases, found, strict=True) if row[index] != fault]
            wrong += [f"{title}, wrong under {name}: {'; '.join(names)}"] * bool(names)
    print("", *wrong, sep="\n")


if __name__ == "__main__":
    main()
