"""A report goes by keys, and by the phrases that stood in their place in older records."""

import pytest

import probes
from fixtures.builders.models import tiny
from probes.report.comparison import compare_records
from probes.report.keys import coverage_states, influence_quantity
from probes.report.text import headline, lines


def part(key, phrase, state, *, keyed):
    if keyed:
        return {"key": key, "part": "worded anew", "state": state, "note": ""}
    return {"part": phrase, "state": state, "note": ""}


def record(verdict, findings, coverage):
    return probes.Report({}, [probes.Result("train", verdict, findings, {"coverage": coverage})]).to_dict()


LOSS = ("loss", "the loss", "probed")


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.parametrize(
    "code, parts, status",
    [
        ("gradients-differ", [LOSS], 0),
        ("gradients-differ", [LOSS, ("unpacked-loss", "the loss against unpacked", "not-covered")], 3),
        ("loss-trains-other-tokens", [LOSS, ("source-labels", "the source's labels", "stand-in")], 3),
        ("parameter-gradient-crosses", [("parameter-gradients", "parameter gradients", "probed")], 0),
        ("parameter-gradient-crosses", [LOSS], 3),
    ],
)
def test_an_error_is_mended_only_if_its_part_was_probed(code, parts, status, keyed):
    old = record("differs", [probes.Finding(code, "error", "Wrong.")], [])
    new = record("isolated", [], [part(*entry, keyed=keyed) for entry in parts])
    assert compare_records(old, new)[1] == status


@pytest.mark.parametrize("keyed", [True, False])
def test_the_all_clear_claims_no_gradients_that_were_not_compared(keyed):
    gap = part("unpacked-gradients", "the weights' gradients against unpacked", "not-covered", keyed=keyed)
    for coverage in ([], [gap]):
        result = probes.Result("train", "isolated", measures={"gradient_gap": 0.0, "coverage": coverage})
        assert ("same outputs and gradients as alone" in headline(result)) == (not coverage)


def test_a_real_check_gives_the_keys_that_a_report_asks_for():
    batch, lengths = probes.pack([[5, 6, 7], [8, 9, 10, 11]], "position-ids")
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    states = coverage_states(probes.check(tiny(num_hidden_layers=1), batch, lengths))
    assert (states["loss"], states["parameter-gradients"]) == ("probed", "probed")


def test_what_influence_measures(report):
    assert influence_quantity(report["naive"].evidence["influence"]) == "loss"
    assert influence_quantity({"quantity": "loss", "unit": "worded anew"}) == "loss"
    assert influence_quantity({"unit": "nats a token"}) == "loss"
    assert influence_quantity({"unit": "output units"}) == "output"


def test_the_leading_error_is_not_found_by_its_message():
    warning = probes.Finding("loss-weights", "warning", "The same words.")
    error = probes.Finding("token-count", "error", "The same words.")
    assert lines(probes.Result("train", "isolated", [warning, error]))[0] == ("ERROR", "The same words. [token-count]")
