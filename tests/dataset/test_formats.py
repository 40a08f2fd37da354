"""Rows become the examples that TRL's trainers make of them, and nothing in a row is dropped in silence."""

import copy
import json
import sys
from functools import cache
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.builders.models import byte_tokenizer, tiny
from fixtures.builders.trainers import dpo_trainer, sft_trainer
from probes import InputError
from probes.dataset.examples import MAX_TOKENS, Example
from probes.dataset.render import tokenizing
from probes.dataset.source import Source, examples_in
from probes.training.hf.trl_preparation import prepare

#: Takes tools, tool calls, parts and an option, and marks the assistant's tokens.
RICH = (
    "{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% if loud %}!{% endif %}"
    "{% macro body(m) %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content or [] %}{{ part.text }}{% endfor %}{% endif %}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endmacro %}"
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ body(m) }}"
    "{% endgeneration %}{% else %}{{ body(m) }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHAT, PLAIN, MARKED = byte_tokenizer(chat=True), byte_tokenizer(), byte_tokenizer()
MARKED.chat_template = RICH
TOOLS = [{"type": "function", "function": {"name": "add"}}]
Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
B = {"role": "assistant", "content": "B"}


def read(rows, tokenizer=CHAT, **options):
    source = Source("rows", **options)
    placed = [(f"row {number}", row) for number, row in enumerate(copy.deepcopy(rows), 1)]
    return list(examples_in(placed, source, tokenizer)), source.account.record()


def labelled(example):
    return example.ids, np.where(example.trained(), example.ids, -100).tolist()


def shown(example, tokenizer=CHAT):
    """The text, with what is trained on in brackets."""
    parts = np.split(example.ids, np.flatnonzero(np.diff(example.trained(), prepend=False)))
    texts = [tokenizer.decode(part) for part in parts]
    return "".join(f"[{text}]" if index % 2 else text for index, text in enumerate(texts))


WORDS = st.text("ab é\n", min_size=1, max_size=6).filter(str.strip)


@st.composite
def chats(draw, parts=False):
    roles = ["system"] * draw(st.integers(0, 1)) + ["user", "assistant"] * draw(st.integers(1, 3))
    content = st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": WORDS}), min_size=1, max_size=2)
    return [{"role": role, "content": draw(content if parts else WORDS)} for role in roles]


def as_completion(chat):
    return {"prompt": chat[:-1], "completion": chat[-1:]}


def as_sharegpt(chat):
    return {"conversations": [{"from": each["role"], "value": each["content"]} for each in chat]}


@st.composite
def masked_tokens(draw, columns):
    ids = draw(st.lists(st.integers(4, 259), min_size=1, max_size=12))
    bits = st.lists(st.integers(0, 1), min_size=len(ids), max_size=len(ids))
    row = {name: draw(bits) for name in columns}
    if "labels" in row:
        row["labels"] = np.where(row["labels"], ids, -100).tolist()
    return {"input_ids": ids, **row}


CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": {"name": "add"}}]}
SFT_CASES = {
    "text": (st.fixed_dictionaries({"text": WORDS | WORDS.map("{}</s>".format)}), {}),
    "text beside its parts": (st.fixed_dictionaries({"instruction": WORDS, "output": WORDS, "text": WORDS}), {}),
    "completion": (st.fixed_dictionaries({"prompt": WORDS, "completion": WORDS}), {}),
    "whole completion": (
        st.fixed_dictionaries({"prompt": WORDS, "completion": WORDS}),
        {"completion_only_loss": False},
    ),
    "chat": (st.fixed_dictionaries({"messages": chats()}), {}),
    "parts": (st.fixed_dictionaries({"messages": chats(parts=True)}), {"assistant_only_loss": True}),
    "sharegpt": (chats().map(as_sharegpt), {}),
    "assistant": (st.fixed_dictionaries({"messages": chats()}), {"assistant_only_loss": True}),
    "chat completion": (chats().map(as_completion), {}),
    "assistant completion": (chats().map(as_completion), {"assistant_only_loss": True, "completion_only_loss": False}),
    "tools": (
        st.fixed_dictionaries(
            {
                "messages": chats().map(lambda chat: [*chat[:-1], CALL, {"role": "tool", "content": "3"}, chat[-1]]),
                "tools": st.sampled_from([json.dumps(TOOLS), "[]"]),
                "chat_template_kwargs": st.fixed_dictionaries({"loud": st.booleans()}),
            }
        ),
        {"assistant_only_loss": True},
    ),
    "labels": (masked_tokens(["labels", "assistant_masks"]), {}),
    "masks": (masked_tokens(["completion_mask", "assistant_masks"]), {"completion_only_loss": True}),
}


@cache
def model():
    return tiny(num_hidden_layers=1)


@pytest.mark.parametrize("case", SFT_CASES)
@settings(max_examples=2)
@given(data=st.data())
def test_tokens_and_labels_are_sft_trainers(case, data):
    strategy, options = SFT_CASES[case]
    rows = data.draw(st.lists(strategy, min_size=12, max_size=12))
    trainer = sft_trainer(model(), datasets.Dataset.from_list(rows), tokenizer=MARKED, max_length=None, **options)
    expected = [(row["input_ids"], row["labels"]) for row in trainer.train_dataset]
    assert [labelled(example) for example in read(rows, MARKED, **options)[0]] == expected


def pairs_of(chat, other, explicit):
    rejected = [{"role": "assistant", "content": chat[-1]["content"] + other}]
    if explicit:
        return {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": rejected}
    return {"chosen": chat, "rejected": chat[:-1] + rejected}


DPO_CASES = {
    "strings": st.fixed_dictionaries({"prompt": WORDS, "chosen": WORDS, "rejected": WORDS}),
    "strings that hold the prompt": st.builds(
        lambda p, a, b: {"chosen": f"{p} x{a}", "rejected": f"{p} y{b}"}, *[WORDS] * 3
    ),
    "chats": st.builds(pairs_of, chats(), WORDS, st.just(True)).map(lambda row: row | {"tools": json.dumps(TOOLS)}),
    "chats that hold the prompt": st.builds(pairs_of, chats(), WORDS, st.just(False)),
}


@cache
def preference_trainer():
    trainer = dpo_trainer(model(), max_length=None)
    trainer.processing_class.chat_template = RICH
    return trainer


@pytest.mark.parametrize("case", DPO_CASES)
@settings(max_examples=3)
@given(data=st.data())
def test_both_answers_are_dpo_trainers(case, data):
    rows = data.draw(st.lists(DPO_CASES[case], min_size=8, max_size=8))
    prepared = prepare(preference_trainer(), datasets.Dataset.from_list(rows), packing=False)
    expected = [
        (row["prompt_ids"] + row[name], len(row["prompt_ids"]))
        for row in prepared
        for name in ("chosen_ids", "rejected_ids")
    ]
    assert [(example.ids, example.prompt_length) for example in read(rows, MARKED)[0]] == expected


@given(chats())
def test_a_template_without_marks_gives_the_mask_of_one_with_them(chat):
    (marked,), _ = read([{"messages": chat}], MARKED, assistant_only_loss=True)
    (unmarked,), account = read([{"messages": chat}], CHAT, assistant_only_loss=True)
    assert labelled(unmarked) == labelled(marked) and "SFTTrainer refuses" in account["warnings"][0]["message"]


@given(st.lists(masked_tokens(["labels"]), min_size=1, max_size=6), st.integers(0, 3), st.integers(0, 3))
def test_padded_and_packed_rows_give_back_their_examples(rows, left, right):
    def padded(values, filler):
        return [filler] * left + list(values) + [filler] * right

    expected = [(row["input_ids"], row["labels"]) for row in rows]
    sizes = [len(ids) for ids, _ in expected]
    ids, labels = (sum(column, []) for column in zip(*expected, strict=True))
    row = {"input_ids": padded(ids, 1), "labels": padded(labels, 1), "attention_mask": padded([1] * len(ids), 0)}
    for marks in (
        {"seq_lengths": sizes},
        {"position_ids": padded([place for size in sizes for place in range(size)], 0)},
        {"attention_mask": padded(np.repeat(range(1, len(sizes) + 1), sizes).tolist(), 0)},
    ):
        assert [labelled(example) for example in read([row | marks])[0]] == expected
    packed = trl.pack_dataset(datasets.Dataset.from_list(rows), 16, "bfd")
    assert sorted(labelled(example) for example in read(list(packed))[0]) == sorted(expected)


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_the_loss_begins_at_the_first_label_past_token_0(bits):
    example = Example.masked(list(range(len(bits))), np.array(bits))
    assert example.trained().tolist() == bits
    assert example.first_target == next((at for at in range(1, len(bits)) if bits[at]), len(bits))


TURN = "<user>Q</s><assistant>[A</s>]"
BOTH = [TURN, TURN.replace("A", "B")]


@pytest.mark.parametrize(
    "row, texts",
    [
        ({"input": "Q", "output": "A"}, [TURN]),
        ({"query": "Q", "response": "A", "history": []}, [TURN]),
        ({"instruction": "Q", "input": float("nan"), "output": "A", "system": None}, [TURN]),
        ({"instruction": "Q", "instances": [{"input": float("nan"), "output": "A"}]}, [TURN]),
        ({"question": "Q", "context": "C", "answer": "A"}, [TURN.replace("Q", "Q\n\nC")]),
        ({"instruction": "Q", "input": "I", "context": ["C"], "response": "A"}, [TURN.replace("Q", "Q\n\nI\n\nC")]),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, [f"<system>S</s>{TURN}"]),
        (
            {"system": "S", "history": "[('q', 'a')]", "instruction": "Q", "output": "A"},
            [f"<system>S</s><user>q</s><assistant>a</s>{TURN}"],
        ),
        ({"system": "S", **as_sharegpt([Q, A])}, ["[<system>S</s><user>Q</s><assistant>A</s>]"]),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "completion": "A"}, [TURN]),
        ({"prompt": json.dumps([Q]), "completion": "A"}, [f"{json.dumps([Q])}[A</s>]"]),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B]}, BOTH),
        ({"prompt": "Q", "chosen": [A], "rejected": [B]}, BOTH),
        ({"question": "Q", "chosen": "A", "rejected": "B"}, BOTH),
        (
            {**as_sharegpt([Q]), "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
            BOTH,
        ),
        ({"messages": [Q], "chosen": "A", "rejected": "B"}, BOTH),
        ({"messages": [Q, A], "rejected_response": "B"}, BOTH),
        ({"query": "Q", "response": "A", "rejected_response": "B"}, BOTH),
    ],
)
def test_other_frameworks_formats(row, texts):
    found, account = read([row])
    assert [shown(example) for example in found] == texts and not account["columns_unread"]


def test_named_preference_columns():
    columns = {"prompt_column": "ask", "chosen_column": "Good", "rejected_column": "bad"}
    assert list(map(shown, read([{"ask": "Q", "good": "A", "bad": "B"}], **columns)[0])) == BOTH


def test_each_row_is_read_in_its_own_format():
    empty = {"text": None, "messages": None, "input_ids": None}
    found, account = read([empty | {"text": "T"}, empty | {"messages": [Q]}, {"input": "Q", "output": "A"}, empty])
    assert list(map(shown, found)) == ["[T</s>]", "[<user>Q</s>]", TURN]
    assert (list(account["formats"].values()), account["rows_skipped"]) == ([1, 1, 1], 1)


def test_columns_that_are_not_read_are_named():
    rows = [{"text": "T", "id": "f" * 64, "notes": None}, {"text": "T", "system": "S", "notes": "word " * 9}]
    account = read(rows)[1]
    assert (account["columns"], account["columns_unread"]) == (["text"], ["id", "system", "notes"])
    assert account["content_unread"] == ["system", "notes"]
    assert read([{"input_ids": [5, 6], "labels": [7]}])[1]["content_unread"] == ["labels"]
    assert read([{"question": "Q", "answer": "A", "context": {"title": "T"}}])[1]["content_unread"] == ["context"]


@pytest.mark.parametrize(
    "row, said",
    [
        ({"messages": [Q, A], "tools": TOOLS}, "leaves tools out"),
        ({"messages": [Q, CALL]}, "leaves tool calls out"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}, "Q"]}]}, "type 'image' were left out"),
        ({"messages": [{"role": "user", "content": ["Q"]}]}, "parts were joined"),
        ({"messages": [Q, A], "system": "S"}, "TRL's trainers read neither"),
        ({"conversations": [{"from": "human", "value": "Q"}]}, "rename them"),
        ({"input_ids": [5, 1], "attention_mask": [1, 0]}, "would pack the padding too"),
        ({"text": json.dumps([Q, A])}, "--messages-column"),
        ({"input_ids": [5, 1, 1, 1]}, "padding is counted"),
    ],
)
def test_where_the_trainer_would_read_otherwise(row, said):
    assert [each["rows"] for each in read([row, row])[1]["warnings"] if said in each["message"]] == [2]


def test_templates_of_other_shapes():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'tool' %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert shown(read([{"messages": [Q, A]}], tokenizer)[0][0]) == "[QA]"
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert (
        "role 'system'"
        in read([{"system": "S", "query": "Q", "response": "A"}], tokenizer)[1]["warnings"][0]["message"]
    )
    (example,), _ = read([{"messages": [Q, CALL], "tools": TOOLS}], PLAIN)
    assert PLAIN.decode(example.ids).count('"add"') == 2


def test_reading_needs_no_trl(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    found, account = read([{"chosen": [Q, A], "rejected": [Q, B]}], assistant_only_loss=True)
    assert list(map(shown, found)) == BOTH and "Without TRL" in str(account["warnings"])


@pytest.mark.parametrize(
    "row, options, message",
    [
        ({"input_ids": [5, 6], "seq_lengths": [1, 2]}, {}, "seq_lengths add up to 3"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, {}, "attention_mask has 1 entries for 2"),
        ({"input_ids": [5, 6.5]}, {}, "whole numbers"),
        ({"input_ids": [5] * (MAX_TOKENS + 1)}, {}, "past the limit"),
        ({"instruction": None, "input": "", "output": "A"}, {}, "'instruction' is missing"),
        ({"text": [Q]}, {}, "--messages-column"),
        ({"prompt": "Q"}, {}, "--text-column"),
        ({"query": "Q", "response": "A", "history": ["q"]}, {}, "history must hold"),
        ({"text": "T"}, {"assistant_only_loss": True}, "needs chats"),
        ({"input_ids": [5, 6]}, {"assistant_only_loss": True}, "needs labels"),
    ],
)
def test_rows_that_are_refused(row, options, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        read([row], **options)


@pytest.mark.parametrize("size", [MAX_TOKENS + 1000, 30_000_000])
def test_an_example_past_the_limit_never_reaches_the_tokenizer_whole(size):
    seen = []

    class Counting(SimpleNamespace):
        def __call__(self, texts, **_):
            seen.extend(map(len, texts))
            return {"input_ids": [range(len(text)) for text in texts]}

    with pytest.raises(InputError, match="row 1: .*past the limit"):
        read([{"text": "a" * size}], Counting(eos_token="</s>"))
    assert max(seen, default=0) <= tokenizing.SURELY_SHORT and sum(seen) < 2 * MAX_TOKENS
