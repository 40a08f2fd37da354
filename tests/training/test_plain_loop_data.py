"""A plain loop on data as real tokenizers make it: one id for BOS, EOS and padding, empty texts, and masked prompts."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import probes
from fixtures.builders.models import tiny
from fixtures.builders.plain_loop import EOT, GPT, documents, positions_of, stream_batch
from probes.training.loops.boundaries import CallBoundaries

pytestmark = pytest.mark.usefixtures("no_repair_search")
EXAMPLES = [[10 + number, 20, 30 + number, 21, 40 + number, EOT][number % 2 :] for number in range(5)]
LABELS = [[-100, -100, *tokens[2:]] for tokens in EXAMPLES]
SOURCE = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(EXAMPLES, LABELS, strict=True)]


@pytest.fixture
def judged(tmp_path, monkeypatch):
    monkeypatch.setattr("probes.training.guard_record.write_report", lambda *args, **kwargs: None)

    def run(source, *steps, model=None):
        model = model or tiny(eos_token_id=EOT).train()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        guard = probes.PackingGuard(source=source, warn=True, budget=0).watch(model, optimizer, output_dir=tmp_path)
        try:
            for step in steps:
                step(model).backward()
                optimizer.step()
                optimizer.zero_grad()
            return guard.report["train"]
        finally:
            guard.close()

    return run


def row(examples, labels=None):
    batch, _ = probes.pack(examples, "position-ids")
    own = [[-100, *targets[1:]] for targets in labels or examples]
    return batch | {"labels": torch.tensor([sum(own, [])])}


def loss_outside(model, batch):
    targets = functional.pad(batch.pop("labels")[0, 1:], (0, 1), value=-100)
    return functional.cross_entropy(model(**batch).logits[0], targets)


def loss_inside(model, batch):
    return model(**batch).loss


def faults_of(result):
    return [finding.code for finding in result.findings if finding.severity != "info"]


@given(
    texts=st.lists(st.lists(st.integers(5, 60), max_size=5), min_size=3, max_size=5),
    layout=st.sampled_from(["eos", "bos", "both"]),
    source_has_them=st.booleans(),
    pad=st.sampled_from([EOT, 5]),
    left=st.sampled_from([0, 3]),
    right=st.sampled_from([0, 2, 4]),
)
def test_the_examples_are_found_among_added_tokens(texts, layout, source_has_them, pad, left, right):
    """The texts at the row's edges are not empty, since an empty one there is padding for all that matters."""
    texts = [
        [61 + number, *text] if text or number in (0, 1, len(texts) - 1) else [] for number, text in enumerate(texts)
    ]
    if layout != "eos":
        texts = [text for text in texts if text]
    examples = [[EOT] * (layout != "eos") + text + [EOT] * (layout != "bos") for text in texts]
    others = [[7, 5, 8], []]
    source = [*examples, [EOT], [7, 5, 8, EOT]] if source_has_them else [*texts, *others]
    pieces = [[pad] * left, *examples, [pad] * right]
    batch = {
        "input_ids": torch.tensor([sum(pieces, [])]),
        "position_ids": torch.tensor([[position for piece in pieces for position in range(len(piece))]]),
    }
    config = transformers.LlamaConfig(bos_token_id=EOT, eos_token_id=EOT)
    found = CallBoundaries(source, None, config).find(batch)
    assert found.spans.lengths == [len(example) for example in examples]
    assert found.spans.starts[0] == left and int(np.sum(~found.spans.real)) == left + right


@pytest.mark.parametrize("loss", [loss_inside, loss_outside])
@pytest.mark.parametrize(
    ("labels", "faults"),
    [
        (LABELS, []),
        (LABELS[:1] + EXAMPLES[1:], ["loss-trains-other-tokens"]),
        ([[*labels[1:], -100] for labels in LABELS], ["loss-trains-other-tokens"]),
    ],
    ids=["sound", "only the first prompt is masked", "shifted twice"],
)
def test_the_trained_tokens_are_compared_with_the_sources_labels(judged, loss, labels, faults):
    result = judged(SOURCE, lambda model: loss(model, row(EXAMPLES, labels)))
    assert faults_of(result)[:1] == faults and result.status == len(faults), result
    assert not faults or "loss-gap" not in result.codes


def test_labels_that_go_missing_later_stop_the_run(judged):
    only_the_last = [[-100] * len(labels) for labels in LABELS[:-1]] + LABELS[-1:]
    steps = [
        lambda model, labels=labels: loss_inside(model, row(EXAMPLES, labels)) for labels in (LABELS, only_the_last)
    ]
    assert "are not trained, though the source has labels" in repr(judged(SOURCE, *steps))


def test_a_mask_or_a_penalty_outside_the_model_is_no_fault(judged):
    def step(model):
        logits = model(**row(EXAMPLES)).logits[0, :-1]
        masked = functional.cross_entropy(logits, row(EXAMPLES, LABELS)["labels"][0, 1:])
        return masked + 1e-4 * logits.logsumexp(-1).square().mean()

    result = judged(SOURCE, step, step)
    assert result and not faults_of(result), result


@pytest.mark.parametrize("wraps", [False, True])
def test_a_roll_must_not_wrap_round(judged, wraps):
    def step(model):
        batch = row(EXAMPLES)
        targets = batch.pop("labels")[0].roll(-1)
        if wraps:
            targets[-1] = EXAMPLES[0][0]
        return functional.cross_entropy(model(**batch).logits[0], targets)

    assert faults_of(judged(EXAMPLES, step)) == ["loss-crosses-boundary"] * wraps


@pytest.mark.parametrize("order", [[1], [0, 1, 2], [2, 0, 1]], ids=["one row", "in order", "shuffled"])
@pytest.mark.parametrize("roll", [None, "each row", "the batch"])
def test_rows_of_a_stream_must_not_wrap_round(judged, order, roll):
    ids, targets = (values[order] for values in stream_batch(0, rows=3))
    targets = {None: targets, "each row": ids.roll(-1, 1), "the batch": ids.roll(-1)}[roll]
    result = judged(documents(), lambda model: model(ids, targets)[1], model=GPT())
    assert ("loss-crosses-boundary" in result.codes) == bool(roll) == bool(result.status), result


def test_a_row_may_go_on_with_the_token_that_it_begins_with(judged):
    texts = [[10, 11, 12], [20, 21, 22], [30, 31, 10, 32]]
    stream = torch.tensor([[token for text in texts for token in (*text, EOT)]])
    assert judged(texts, lambda model: model(stream[:, :10], stream[:, 1:11])[1], model=GPT())


@pytest.mark.parametrize("by_tokens", [False, True])
def test_a_mean_of_means_gets_a_warning(judged, by_tokens):
    def step(model):
        batches = [row(EXAMPLES[:4]), row(EXAMPLES[4:])]
        counts = [(batch["labels"] >= 0).sum() if by_tokens else 1 for batch in batches]
        return sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)

    assert faults_of(judged(EXAMPLES, step)) == ([] if by_tokens else ["loss-weights"])


@pytest.mark.parametrize(("masks", "verdict"), [(True, "isolated"), (False, "leaks")])
def test_the_model_shows_that_an_added_token_opens_each_document(judged, masks, verdict):
    class OpensAtEOT(GPT):
        def forward(self, idx, targets):
            columns = torch.arange(idx.shape[1]).expand_as(idx)
            positions = columns - torch.where(idx == EOT, columns, 0).cummax(1).values
            return super().forward(idx, targets.masked_fill(targets == EOT, -100), positions)

    model = OpensAtEOT(masks=masks, ignores_crossing_targets=False)
    result = judged(documents(), lambda model: model(*stream_batch(1))[1], model=model)
    assert result.verdict == verdict, result
    assert ("open the example after it" in repr(result)) == masks


@pytest.mark.parametrize("off_by_one", [False, True])
def test_marks_do_not_make_a_bos_of_an_eos(judged, off_by_one):
    """BOS and EOS are one id, and the source has neither. But the row begins with text, so the id ends examples."""
    texts = [tokens[:-1] for tokens in EXAMPLES]
    examples = [texts[0], *([EOT, *text] for text in texts[1:]), [EOT]] if off_by_one else EXAMPLES
    model = tiny(eos_token_id=EOT, bos_token_id=EOT).train()
    result = judged(texts, lambda model: loss_inside(model, row(examples)), model=model)
    assert result.status == off_by_one, result


def test_a_row_in_which_only_the_last_example_is_trained_gets_a_warning(judged):
    labels = [[-100] * len(tokens) for tokens in EXAMPLES[:-1]] + EXAMPLES[-1:]
    result = judged(EXAMPLES, lambda model: loss_inside(model, row(EXAMPLES, labels)))
    assert faults_of(result) == ["examples-untrained"]


@pytest.mark.parametrize("sound", [True, False])
def test_a_step_may_cut_an_example_and_then_add_its_eos(sound):
    model = tiny(eos_token_id=EOT).train()

    def step(examples):
        batch = row([[*tokens[:4], EOT] for tokens in examples])
        return loss_inside(model, batch if sound else batch | {"labels": batch["input_ids"]})

    examples = [list(range(10 * number, 10 * number + size)) for number, size in enumerate((3, 5, 8, 6), 1)]
    assert probes.check_step(model, step, examples).verdict == ("isolated" if sound else "leaks")


@pytest.mark.parametrize("masks_prompts", [True, False])
def test_a_step_that_drops_the_examples_labels_gets_a_warning(masks_prompts):
    model = tiny(eos_token_id=EOT).train()

    def step(examples):
        labels = [example["labels"] for example in examples] if masks_prompts else None
        return loss_inside(model, row([example["input_ids"] for example in examples], labels))

    assert faults_of(probes.check_step(model, step, SOURCE)) == ([] if masks_prompts else ["loss-unlike-source"])


class Encoder(GPT):
    """It keeps the documents apart, and lets each token read all of its own."""

    def forward(self, idx):
        positions = positions_of(idx)
        numbers = (positions == 0).cumsum(1)
        hidden = self.wte(idx) + self.wpe(positions)
        allowed = numbers[:, :, None] == numbers[:, None]
        return self.head(
            hidden + functional.scaled_dot_product_attention(*self.qkv(hidden).chunk(3, -1), allowed)
        ), None


def scored(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize(
    ("kind", "shifts", "faults"),
    [
        (GPT, True, []),
        (GPT, False, ["loss-trains-other-tokens"]),
        (Encoder, True, ["sees-future"]),
        (Encoder, False, ["causality-undeclared"]),
    ],
    ids=["sound", "never shifted", "no causal mask", "an autoencoder"],
)
def test_the_gradient_shows_whether_a_model_is_meant_to_be_causal(judged, kind, shifts, faults):
    ids, targets = stream_batch(0, rows=2)
    targets = (targets if shifts else ids).masked_fill(ids == EOT, -100)
    result = judged(documents(), lambda model: scored(model(ids)[0], targets), model=kind())
    assert faults_of(result)[:1] == faults, result


@pytest.mark.parametrize("crosses", [False, True])
def test_a_second_target_that_may_cross_is_named(judged, crosses):
    def step(model):
        batch = row(EXAMPLES)
        first = functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
        second = functional.pad(first[:, 1:], (0, 1), value=-100)
        logits = model(**batch).logits
        return scored(logits, first) + 0.3 * scored(logits, second if crosses else second.where(first >= 0, -100))

    assert ("the targets of the loss's other terms" in judged(EXAMPLES, step).not_covered) == crosses


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_micro_batch_whose_gradients_are_zeroed_gets_a_warning(judged, zeroes):
    def step(model):
        batches = [row(EXAMPLES[:2]), row(EXAMPLES[2:4])]
        loss_inside(model, batches[0]).backward()
        if zeroes:
            model.zero_grad()
        return loss_inside(model, batches[1])

    assert faults_of(judged(EXAMPLES, step)) == ["examples-untrained"] * zeroes


@pytest.mark.parametrize("source_has_it", [False, True])
def test_one_pad_that_is_a_bos_is_no_example(source_has_it):
    texts = [[10, 11, 12, 13], [20, 21], [30, 31, 32, 33, 34]]
    ids = torch.tensor([[1, *text, *[1] * (5 - len(text))] for text in texts])
    source = [[1] * source_has_it + text for text in texts]
    found = CallBoundaries(source, None, transformers.LlamaConfig(bos_token_id=1)).find({"input_ids": ids})
    assert found.spans.lengths == [5, 3, 6]


def test_a_loss_mask_may_hold_weights(judged):
    source = [{"input_ids": tokens, "loss_mask": [0.1, 0.1] + [1.0] * (len(tokens) - 2)} for tokens in EXAMPLES]
    assert not faults_of(judged(source, lambda model: loss_outside(model, row(EXAMPLES))))


@pytest.mark.parametrize("trains_prompts", [False, True])
def test_a_penalty_on_tokens_that_are_learnt_is_no_target(judged, trains_prompts):
    """The model knows all prompts but one by heart, and has never seen the answers."""
    prompts = [[10 + number, 20 + number, 30 + number, 40 + number] for number in range(5)]
    learnt = torch.tensor(prompts[1:])
    examples = [[*prompt, 50 + number, 55 + number, EOT] for number, prompt in enumerate(prompts)]
    labels = [[-100] * 4 + tokens[4:] for tokens in examples]
    model = GPT()
    optimizer = torch.optim.SGD(model.head.parameters(), lr=2.0)
    for _ in range(60):
        model(learnt[:, :-1], learnt[:, 1:])[1].backward()
        optimizer.step()
        optimizer.zero_grad()

    def step(model):
        batch = row(examples, None if trains_prompts else labels)
        logits, _ = model(batch["input_ids"])
        targets = functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        return scored(logits, targets) + 1e-4 * logits.logsumexp(-1).square().mean()

    source = [{"input_ids": tokens, "labels": own} for tokens, own in zip(examples, labels, strict=True)]
    assert faults_of(judged(source, step, model=model)) == ["loss-trains-other-tokens"] * trains_prompts


@pytest.mark.parametrize(
    ("source_ends", "crosses"), [([], False), ([EOT], True)], ids=["its BOS ends a text", "it has an EOS"]
)
def test_only_a_text_with_no_eos_may_be_trained_on_the_next_bos(judged, source_ends, crosses):
    texts = [tokens[:-1] + source_ends for tokens in EXAMPLES]
    batch = row([[1, *text] for text in texts])
    ids = batch["input_ids"]
    model = GPT(ignores_crossing_targets=False)
    result = judged(texts, lambda model: model(ids, ids.roll(-1, 1), positions=batch["position_ids"])[1], model=model)
    assert ("loss-crosses-boundary" in result.codes) == crosses == bool(result.status), result


@pytest.mark.parametrize("by_id", [False, True])
def test_an_eos_that_is_masked_as_padding_gets_a_warning(judged, by_id):
    labels = [[*tokens[:-1], -100] for tokens in EXAMPLES] if by_id else None
    result = judged(EXAMPLES, lambda model: loss_outside(model, row(EXAMPLES, labels)))
    assert faults_of(result) == ["eos-labels-lost"] * by_id
