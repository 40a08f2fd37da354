import pytest

import probes
from fixtures.faults.table import CLEAN, FAULTS, stock_identity
from probes.runtime import sparse_backward


def run(case, fault, **options):
    setup = case.build(fault)
    return probes.check(setup.model, setup.batch, setup.lengths, **setup.options, **options)


#: Seeking a repair for these takes long.
LONG_SEARCH = {
    "5% off under a kernel that refuses float32",
    "5% off under fp8",
    "5% off on a path for bfloat16 alone",
    "a detached mix of 1e-4 beside a native scan",
    "a detached mix of 1e-6 beside experts",
}


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_planted_fault(case, request):
    if not case.tried:
        request.getfixturevalue("no_repair_search")
    assert_diagnosed(case, run(case, True))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.long if case.name in LONG_SEARCH else pytest.mark.slow)
        for case in FAULTS
        if not case.tried
    ],
    ids=lambda case: case.name,
)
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
def test_no_fault_is_lost_by_skipping_zeros(case, monkeypatch):
    monkeypatch.setattr(sparse_backward, "_WORTHWHILE", 0)
    assert run(case, True, diagnose=False).verdict == case.verdict


@pytest.fixture(scope="module")
def clean_results():
    """Many faults have the same clean twin, which is checked once."""
    return {}


@pytest.mark.parametrize("case", FAULTS + CLEAN, ids=lambda case: case.name)
def test_clean_case_raises_no_alarm(case, clean_results):
    setup = case.build(False)
    key = stock_identity(setup) or case.name
    if key not in clean_results:
        clean_results[key] = probes.check(setup.model, setup.batch, setup.lengths, **setup.options)
    result = clean_results[key]
    assert (result.verdict, result.status) == ("isolated", 0), result


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_quick_misses_only_what_the_docs_say(case):
    result = run(case, True, quick=True, diagnose=False)
    assert (result.verdict != case.verdict) == case.quick_misses, result
    assert result.measures["skipped"]


@pytest.mark.parametrize("name", ["convolution (LFM2)", "recurrence (Qwen3.5)"])
def test_hybrids_are_blamed_outside_attention(name):
    result = run(next(case for case in FAULTS if case.name == name), True, explain=True)
    assert result.measures["modules"]
    assert all("conv" in module or "linear_attn" in module for module in result.measures["modules"])
    assert result.measures["attention_crossing"] == 0
    assert result.evidence["influence"]["matrix"][1][0] != 0
