import pytest

import probes
from fixtures.faults.table import CLEAN, FAULTS, stock_identity
from probes.runtime import skip_zeros


def run(case, fault, **options):
    setup = case.build(fault)
    return probes.check(setup.model, setup.batch, setup.lengths, **setup.options, **options)


#: The markers of faults whose diagnosis takes seconds. The sweeps below assert their verdicts in every run.
COSTLY = {
    "recurrence (Qwen3.5)": pytest.mark.slow,
    "detached look ahead": pytest.mark.slow,
    "detached, between far examples": pytest.mark.long,
    "detached, six examples back": pytest.mark.slow,
    "detached, in bfloat16": pytest.mark.long,
    "detached, beside bfloat16 experts": pytest.mark.long,
    "a detached mix of 1e-5": pytest.mark.slow,
    "a detached mix of 1e-6": pytest.mark.slow,
    "a detached mix of 1e-6 beside a scan": pytest.mark.slow,
    "a faint mix in float32 alone": pytest.mark.slow,
    "a mix at one step in fifty": pytest.mark.slow,
    "only without autograd": pytest.mark.slow,
    "neighbour's length, among many": pytest.mark.slow,
    "targets rolled in each half": pytest.mark.long,
    "noise sized by the row, beside experts": pytest.mark.slow,
    "future at the row's 64th tokens": pytest.mark.slow,
    "a scan that does not reset, in bfloat16": pytest.mark.slow,
    "a scan beside experts": pytest.mark.slow,
    "a scan beside fp8": pytest.mark.slow,
    "5% off under a kernel that refuses float32": pytest.mark.long,
    "5% off under fp8": pytest.mark.long,
    "5% off on a path for bfloat16 alone": pytest.mark.long,
    "a detached mix of 1e-4 beside a native scan": pytest.mark.long,
    "a detached mix of 1e-6 beside experts": pytest.mark.long,
}
#: These assert no fix, so the default run seeks no repair for them, and the slow run does.
WITHOUT_A_FIX = [case for case in FAULTS if not case.tried and case.name not in COSTLY]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=COSTLY.get(case.name, ())) for case in FAULTS], ids=lambda case: case.name
)
@pytest.mark.sampled(2)
def test_planted_fault(case, request):
    if case in WITHOUT_A_FIX:
        request.getfixturevalue("no_repair_search")
    assert_diagnosed(case, run(case, True))


@pytest.mark.slow
@pytest.mark.parametrize("case", WITHOUT_A_FIX, ids=lambda case: case.name)
@pytest.mark.sampled(4, rest="long")
def test_the_search_for_a_repair_spoils_no_diagnosis(case):
    assert_diagnosed(case, run(case, True))


def assert_diagnosed(case, result):
    assert result.verdict == case.verdict, result
    assert case.code in result.codes, result
    assert result.status != 0
    assert "explanation-failed" not in result.codes, result
    if case.modules is not None:
        assert result.measures["modules"] == case.modules
        assert result.findings[0].module == case.modules[0]
    if case.tried:
        assert case.tried in [finding.tried for finding in result.findings], result


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
@pytest.mark.sampled(23, rest="long")
def test_no_fault_is_lost_by_skipping_zeros(case, monkeypatch):
    monkeypatch.setattr(skip_zeros, "_WORTHWHILE", 0)
    assert run(case, True, diagnose=False).verdict == case.verdict


@pytest.fixture(scope="module")
def clean_results():
    """Many faults have the same clean twin, which is checked once."""
    return {}


@pytest.mark.parametrize("case", FAULTS + CLEAN, ids=lambda case: case.name)
@pytest.mark.sampled(7, rest="long")
def test_clean_case_raises_no_alarm(case, clean_results):
    setup = case.build(False)
    key = stock_identity(setup) or case.name
    if key not in clean_results:
        clean_results[key] = probes.check(setup.model, setup.batch, setup.lengths, **setup.options)
    result = clean_results[key]
    assert (result.verdict, result.status) == ("isolated", 0), result


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
@pytest.mark.sampled(7, rest="long")
def test_quick_misses_only_what_the_docs_say(case):
    result = run(case, True, quick=True, diagnose=False)
    assert (result.verdict != case.verdict) == case.quick_misses, result
    assert result.measures["skipped"]


@pytest.mark.parametrize("name", ["convolution (LFM2)", "recurrence (Qwen3.5)"])
@pytest.mark.usefixtures("no_repair_search")
def test_hybrids_are_blamed_outside_attention(name):
    result = run(next(case for case in FAULTS if case.name == name), True, explain=True)
    assert result.measures["modules"]
    assert all("conv" in module or "linear_attn" in module for module in result.measures["modules"])
    assert result.measures["attention_crossing"] == 0
    assert result.evidence["influence"]["matrix"][1][0] != 0
