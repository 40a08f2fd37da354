"""A probe is one function and one row. The loop gives it its failures, its retries and its part in the verdict."""

import pytest

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from probes.checks import loop
from probes.checks.probe import Probe
from probes.codes import finding
from probes.evidence import Evidence

pytestmark = pytest.mark.filterwarnings("ignore::probes.CoverageWarning")


@pytest.fixture
def check_with(monkeypatch):
    def check(run, *, quick=False, **row):
        monkeypatch.setattr(loop, "PROBES", (*loop.PROBES, Probe("new", run, lambda state: True, "new", 1, **row)))
        return probes.check(tiny(num_hidden_layers=1), batch_for(), LENGTHS, quick=quick, diagnose=False)

    return check


def sees_a_leak(state):
    yield Evidence.from_findings("new", [finding("crosses-boundary", f"Among {state.layout.count} examples.")])


def test_its_evidence_decides(check_with):
    result = check_with(sees_a_leak)
    assert (result.verdict, result.findings[0].message) == ("leaks", f"Among {len(LENGTHS)} examples.")


def test_the_quick_check_leaves_it_out_if_its_row_says_so(check_with):
    assert check_with(sees_a_leak, quick=True, skipped_by_quick="the new probe").verdict == "isolated"


def test_one_that_raises_gives_no_answer(check_with):
    result = check_with(lambda state: 1 / 0)
    assert (result.verdict, result.codes[0]) == ("inconclusive", "probe-failed")


def test_one_that_runs_out_of_memory_gets_fewer_examples(check_with):
    def needs_memory(state):
        if state.layout.count > 2:
            raise MemoryError
        yield Evidence("new", "clean")

    result = check_with(needs_memory, retry_on_fewer=True)
    assert (result.verdict, result.not_covered) == ("isolated", ["the whole batch in the new test"])
