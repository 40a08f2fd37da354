from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probes.checks.decide import REQUIRED, apply_strict, decide
from probes.codes import Outcome
from probes.evidence import Evidence
from probes.measures import not_covered, stand_in
from probes.results import VERDICTS, Result

CLEAN = [Evidence(probe, "clean") for probe in sorted(REQUIRED)]


def test_no_evidence_is_no_answer():
    assert decide([]) == "inconclusive"
    assert decide(CLEAN) == "isolated"


@pytest.mark.parametrize("probe", ["outputs", "inputs", "gradient", "swap", "solo"])
def test_each_probe_is_needed(probe):
    others = [each for each in CLEAN if each.probe != probe]
    assert decide(others) == decide([*others, Evidence(probe, "skipped")]) == "inconclusive"


@given(st.permutations(get_args(Outcome)))
def test_the_gravest_outcome_stands_in_any_order(outcomes):
    evidence = [*CLEAN, *(Evidence("swap", outcome) for outcome in outcomes)]
    verdicts = []
    for gone in ("leaks", "differs", "refused", "blind", None):
        verdicts.append(decide(evidence))
        evidence = [each for each in evidence if each.outcome != gone]
    assert verdicts == ["leaks", "differs", "unsupported", "inconclusive", "isolated"]


def test_strict_refuses_a_gap_and_accepts_a_stand_in():
    def strictly(verdict, entry):
        return apply_strict(Result("batch", verdict, measures={"coverage": [entry]})).verdict

    gap = not_covered("part", "note")
    assert decide([*CLEAN, Evidence("set-up", "clean", coverage=[gap])]) == "isolated"
    assert [strictly(verdict, gap) for verdict in VERDICTS] == [*VERDICTS[:-1], "inconclusive"]
    assert strictly("isolated", stand_in("part", "note")) == "isolated"
