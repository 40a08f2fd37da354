"""The A/B's orders and groups, and the data audit's measure of similar neighbours."""

import json
from dataclasses import replace

import pytest

import probes
from fixtures.builders.models import byte_tokenizer, tiny
from probes import InputError
from probes.dataset import overlap
from probes.dataset.examples import Example
from probes.dataset.source import Source, read_examples
from probes.report.summary import summarize
from probes.studies.ab.arms import Settings
from probes.studies.ab.splitting import ORDERS, Split

#: Four answers to each of 30 prompts. A prompt is its own number, and an answer is its place in the data.
ANSWERS = [Example([place // 4, place], prompt_length=1) for place in range(120)]
SETTINGS = Settings(steps=30, batch_size=4, held_out=6)


def prompts(examples):
    return {example.ids[0] for example in examples}


def written(folder, rows):
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "data.jsonl")


@pytest.mark.parametrize("order", ORDERS)
def test_no_held_out_prompt_is_trained_on(order):
    split = Split.of(ANSWERS, replace(SETTINGS, order=order))
    steps = split.steps(0)
    assert len(prompts(split.held_out)) == 6 and len(split.training) == 96
    assert not any(prompts(step) & prompts(split.held_out) for step in steps)
    assert sorted(example.ids for step in steps[:24] for example in step) == sorted(e.ids for e in split.training)
    assert all(len(prompts(step)) == 1 for step in steps) == (order != "shuffled")
    assert steps != split.steps(1)


def test_a_column_groups_what_is_scattered_and_the_data_order_leaves_it_so():
    scattered = [replace(example, group=str(place % 30)) for place, example in enumerate(ANSWERS)]
    for step in Split.of(scattered, replace(SETTINGS, order="groups")).steps(0):
        assert len({example.group for example in step}) == 1
    split = Split.of(scattered, replace(SETTINGS, order="data", batch_size=5))
    assert not {example.group for example in split.held_out} & {example.group for example in split.training}
    in_order = [example for example in scattered if example in split.training]
    for step in split.steps(0):
        start = in_order.index(step[0])
        assert step == in_order[start : start + 5]


def test_a_prompt_that_all_have_is_no_group_but_a_repeated_example_is():
    split = Split.of([Example([7, place // 2], prompt_length=1) for place in range(60)], SETTINGS)
    assert {len(group) for group in split.groups} == {2}
    assert not any(example in split.training for example in split.held_out)


def test_bad_groups_and_orders_are_refused(tmp_path):
    with pytest.raises(InputError, match="in 2 group.*--group-column"):
        Split.of([replace(example, group=str(example.ids[1] % 2)) for example in ANSWERS], SETTINGS)
    with pytest.raises(InputError, match="--order must be one of"):
        Split.of(ANSWERS, replace(SETTINGS, order="sorted"))
    path = written(tmp_path, [{"input_ids": [1, 2], "Topic": 0}, {"input_ids": [3, 4]}])
    with pytest.raises(InputError, match="line 2: --group-column 'topic' is missing"):
        list(read_examples(Source(path, group_column="topic"), None))


@pytest.mark.slow
def test_the_ab_keeps_groups_together_and_says_so(tmp_path):
    path = written(tmp_path, [{"text": f"topic {place % 9}, text {place}", "topic": place % 9} for place in range(18)])
    options = {"steps": 2, "batch_size": 2, "held_out": 2, "order": "groups", "group_column": "topic"}
    record = probes.run_ab(tiny(num_hidden_layers=1), byte_tokenizer(), path, **options)
    notes = " ".join(summarize(record).notes)
    assert "packed together" in notes and "7 groups were for training" in notes
    assert "Columns read: text, topic" in notes
    for arm in record["arms"][1:]:
        arm.update(outcome="worse", delta=0.04)
    assert "isolated, 0.040 higher (no leak: probably rounding); naive, 0.040 higher (worse)" in (
        summarize(record).conclusion
    )


def test_only_trained_tokens_that_are_new_to_their_example_can_be_copied():
    first = Example([1, 2, 3, 4, 5, 6])
    assert overlap.copyable_share([[first, first]]) == 3 / 10
    assert overlap.copyable_share([[first], [first]]) == 0
    assert overlap.copyable_share([[first, replace(first, prompt_length=5)]]) == 1 / 6
    assert overlap.copyable_share([[first, Example([1, 2, 3, 4, 1, 2, 3, 4])]]) == 1 / 12
    assert overlap.copyable_share([[]]) == 0


def test_a_sample_of_bounded_size_speaks_for_the_whole_stream(monkeypatch):
    monkeypatch.setattr(overlap, "_SAMPLE_TOKENS", 8000)
    count = overlap.OverlapCount(20)
    for place in range(20_000):  # Only the second half comes in pairs, whose second can copy 7 of the 18 labels.
        text = place if place < 10_000 else place // 2 * 2
        count.add(Example(list(range(10 * text, 10 * text + 10))))
    entry = count.entry()
    assert entry["in_order"] == pytest.approx(7 / 18 / 2, abs=0.03) and entry["shuffled"] < 0.005
    assert len(count._examples.rows()) == 800


def test_the_audit_tells_of_similar_neighbours(tmp_path, model_folder):
    rows = [{"input_ids": [text, 3, text, 4, text, 5, text, 6]} for text in range(10, 110)]
    for repeats, is_similar in ((1, False), (2, True)):
        record = probes.audit_data(model_folder, written(tmp_path, [row for row in rows for _ in range(repeats)]), 16)
        assert record["overlap"]["in_order"] == pytest.approx(5 / 14 * is_similar)
        assert ("--order data" in " ".join(summarize(record).notes)) == is_similar
