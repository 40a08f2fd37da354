"""The tokens that prefix trees would save, against a brute force."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.builders.models import byte_tokenizer, tiny
from fixtures.oracles.sharing import sharing
from probes.dataset.sharing import SharingCount
from probes.report.summary import summarize
from probes.studies.data_audit import audit_data

EXAMPLES = st.lists(st.sampled_from([1, 2, 256, 257]), min_size=1, max_size=7)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.lists(EXAMPLES, min_size=1, max_size=3), min_size=1, max_size=8), st.integers(2, 20))
def test_the_count_is_the_brute_forces(records, limit):
    count = SharingCount(limit)
    for record in records:
        count.add(record)
    assert count.entry() == sharing(records, limit)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    tiny().config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)

    def audit(rows, length):
        (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return audit_data(str(folder), str(folder / "data.jsonl"), length)

    return audit


def test_a_pair_shares_its_prompt_if_both_answers_fit_a_row(audit):
    rows = [{"prompt": letter * 20, "chosen": "yyyy", "rejected": "nnnn"} for letter in "abc"]
    record = audit(rows, 32)
    assert record["sharing"]["saved_within_records"] == record["sharing"]["saved_in_full_rows"] == 60
    assert "Prefix trees would save 40%" in summarize(record).conclusion
    assert audit(rows, 26)["sharing"]["saved_within_records"] == 0


def test_a_system_prompt_is_saved_once_for_each_further_example_in_a_row(audit):
    rows = [{"input_ids": [7] * 10 + [20 + number] * 5} for number in range(6)]
    assert audit(rows, 25)["sharing"] == {"tokens": 90, "saved_within_records": 0, "saved_in_full_rows": 40}


def test_a_histogram_has_no_tokens_to_share(audit):
    record = audit([{"length": 5, "count": 9}], 16)
    assert "sharing" not in record and "trees" not in summarize(record).conclusion
