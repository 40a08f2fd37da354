"""`PackingGuard.watch` on loops with no Trainer."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import probes
from fixtures.builders.models import tiny
from fixtures.builders.plain_loop import EOT, GPT, VOCABULARY, WIDTH, documents, positions_of, stream_batch
from fixtures.stacks.data import SPECIAL, WORDS, word_tokenizer

pytestmark = pytest.mark.usefixtures("no_repair_search")


@pytest.fixture
def watch(tmp_path):
    guards = []

    def start(model, *optimizers, tokenizer=None, **options):
        guard = probes.PackingGuard(**{"source": documents(), "budget": 0} | options)
        guards.append(guard.watch(model, *optimizers, tokenizer=tokenizer, output_dir=tmp_path))
        return guard

    with pytest.MonkeyPatch.context() as patch:  # Drawing the page takes longer than all the rest.
        patch.setattr("probes.training.guard_record.write_report", lambda *args, **kwargs: None)
        yield start
        for guard in guards:
            guard.close()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def own_loss(model, number):
    return model(*stream_batch(number))[1]


def train(model, optimizer, steps=1, loss=own_loss):
    for number in range(steps):
        loss(model, number).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_a_sound_loop_trains_to_the_same_bits_and_every_step_is_audited(watch):
    model = GPT()
    twin = GPT()
    optimizer = sgd(model)
    guard = watch(model, optimizer)
    train(model, optimizer, steps=6)
    train(twin, sgd(twin), steps=6)
    result = guard.report["train"]
    assert result and result.measures["boundaries"] == ["the source examples"]
    assert result.measures["watched"]["steps"] == result.measures["batches"]["audited"] == 6
    assert torch.equal(weights(model), weights(twin))
    assert torch.equal(weights(pickle.loads(pickle.dumps(copy.deepcopy(model)))), weights(twin))
    guard.close()
    assert not model._forward_pre_hooks and not optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize(
    ("fault", "code"),
    [({"masks": False}, "LEAKS"), ({"ignores_crossing_targets": False}, "loss trains the last token")],
)
def test_a_fault_stops_the_first_update(watch, fault, code):
    model = GPT(**fault)
    before = weights(model)
    optimizer = sgd(model)
    watch(model, optimizer)
    with pytest.raises(probes.PackingError, match=code):
        train(model, optimizer)
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("masks", [True, False])
def test_rows_joined_by_eos_with_no_marks_and_no_source_get_no_verdict(watch, masks):
    model = GPT(masks=masks)
    optimizer = sgd(model)
    watch(model, optimizer, source=None)
    with pytest.raises(probes.PackingError, match="(?s)INCONCLUSIVE.*--source"):
        train(model, optimizer)


def test_marks_are_named_as_taken_on_trust_and_doubted_when_they_run_on(watch):
    def loss(model, number):
        ids, targets = stream_batch(number, rows=2)
        positions = positions_of(ids) if number < 2 else torch.arange(ids.shape[1]).expand_as(ids)
        return model(ids, targets, positions)[1]

    model = GPT()
    optimizer = sgd(model)
    guard = watch(model, optimizer, source=None)
    train(model, optimizer, steps=2, loss=loss)
    assert guard.report and "the true boundaries" in guard.report["train"].not_covered
    with pytest.raises(probes.PackingError, match="has an EOS"):
        train(model, optimizer, steps=5, loss=loss)


def test_a_later_micro_batch_with_wrong_positions_is_found_before_its_update(watch):
    model = GPT()
    optimizer = sgd(model)
    watch(model, optimizer)
    with pytest.raises(probes.PackingError, match="(?s)update of step 3.*LEAKS.*do not restart"):
        for number in range(8):
            ids, targets = stream_batch(number)
            positions = torch.arange(ids.shape[1])[None] if number == 5 else positions_of(ids)
            model(ids, targets, positions)[1].backward()
            if number % 2:
                before = weights(model)
                optimizer.step()
                optimizer.zero_grad()
    assert torch.equal(weights(model), before)


def test_a_spot_check_finds_what_no_audit_can_see(watch, monkeypatch):
    model = GPT()
    optimizer = sgd(model)
    watch(model, optimizer, budget=1)
    train(model, optimizer, steps=12)
    monkeypatch.setattr("probes.training.watch.spot_checks.SpotChecks.is_due", lambda *_: True)
    monkeypatch.setattr("fixtures.builders.plain_loop.EOT", -1)
    with pytest.raises(probes.PackingError, match="(?s)update of step 13.*spot check"):
        model(*(torch.tensor([[*documents()[0], 2, *documents()[1]]]),) * 2)[1].backward()
        optimizer.step()


@pytest.mark.parametrize("crosses", [False, True])
def test_a_loss_outside_the_model_is_read_past_warm_ups_autocast_a_scaler_and_two_optimizers(watch, crosses):
    model = GPT()
    optimizers = [torch.optim.SGD(model.wte.parameters()), torch.optim.SGD(model.head.parameters())]
    guard = watch(model, *optimizers, warn=True, causal=True)
    noise = torch.randint(VOCABULARY, (1, 20))
    with torch.no_grad():
        model(noise)
    model(noise)
    model(noise, noise)[1].backward()
    model.zero_grad()
    scaler = torch.amp.GradScaler("cpu")
    for number in range(2):
        ids, targets = stream_batch(number)
        with torch.autocast("cpu", torch.bfloat16):
            targets = targets if crosses else targets.masked_fill(ids == EOT, -100)
            loss = functional.cross_entropy(model(ids)[0].flatten(0, 1), targets.flatten())
        scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    result = guard.report["train"]
    assert ("loss-crosses-boundary" in result.codes, result.status) == (crosses, int(crosses))
    assert result.measures["watched"]["steps"] == 2
    assert {"evaluation", "the loss after the first step"} <= set(result.not_covered)


def test_a_step_with_a_closure_is_stopped_before_its_update(watch):
    model = GPT(masks=False)
    before = weights(model)
    optimizer = sgd(model)
    watch(model, optimizer, quick=True)
    with pytest.raises(probes.PackingError, match="LEAKS"):
        optimizer.step(lambda: own_loss(model, 0).backward())
    assert torch.equal(weights(model), before)


def test_a_source_of_text_needs_a_tokenizer(watch):
    texts = [" ".join(WORDS[token - len(SPECIAL)] for token in document) for document in documents()]
    model = GPT()
    optimizer = sgd(model)
    watch(model, optimizer, source=texts)
    with pytest.raises(probes.InputError, match="--tokenizer"):
        train(model, optimizer)
    guard = watch(model, optimizer, source=texts, tokenizer=word_tokenizer(), quick=True)
    train(model, optimizer)
    assert guard.report


@pytest.mark.parametrize(("trained_padding", "error"), [(0, None), (2, "labels-on-padding")])
@pytest.mark.parametrize("eos", [2, 63])
def test_a_full_stop_that_ends_every_example_is_not_its_eos(watch, eos, trained_padding, error):
    """The model's config names the EOS 2. The other shows only by standing between examples."""
    source = [[10 + number, 30 + number, 20, 5] for number in range(3)]
    batch, _ = probes.pack([[*tokens, eos] for tokens in source], "position-ids")
    ids = functional.pad(batch["input_ids"], (0, trained_padding), value=eos)
    positions = torch.cat([batch["position_ids"], 5 + torch.arange(trained_padding)[None]], 1)
    model = tiny(eos_token_id=2).train()
    optimizer = sgd(model)
    guard = watch(model, optimizer, source=source, warn=True)
    labels = ids.masked_fill(positions == 0, -100)
    model(input_ids=ids, position_ids=positions, labels=labels, use_cache=False).loss.backward()
    optimizer.step()
    result = guard.report["train"]
    assert error in result.codes if error else result, result


def test_a_source_of_other_tokens_gives_no_verdict(watch):
    model = GPT()
    optimizer = sgd(model)
    watch(model, optimizer, source=[document[::-1] for document in documents()])
    with pytest.raises(probes.PackingError, match="not those of the source"):
        train(model, optimizer)


@pytest.mark.parametrize("packs", [True, False])
def test_padding_and_an_added_bos_are_told_from_the_examples(watch, packs):
    examples = [[1, *document, EOT] for document in documents()[:4]]
    rows = [examples[0] + examples[1], examples[2] + examples[3]] if packs else examples
    ids = torch.tensor([row + [0] * (20 - len(row)) for row in rows])
    model = GPT()
    optimizer = sgd(model)
    guard = watch(model, optimizer, quick=True)
    model(ids, ids.roll(-1, 1).masked_fill(ids == 0, -100))[1].backward()
    optimizer.step()
    result = guard.report["train"]
    assert result and ("not-packed" in result.codes) != packs
    assert [length for row in result.measures["lengths"] for length in row] == list(map(len, examples))


def test_layers_that_run_outside_what_looks_like_the_model_give_no_verdict(watch):
    embed = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH))
    mix = nn.GRU(WIDTH, WIDTH, batch_first=True)
    optimizer = torch.optim.SGD([*embed.parameters(), *mix.parameters()])
    guard = watch(embed, optimizer, warn=True)
    mix(embed(stream_batch(0)[0]))[0].sum().backward()
    optimizer.step()
    assert guard.report["train"].verdict == "inconclusive" and "GRU" in repr(guard.report)


def test_a_run_that_begins_inside_one_long_example_gets_its_verdict_at_the_first_packed_row(watch):
    long = list(range(6, 50))
    model = GPT()
    optimizer = sgd(model)
    guard = watch(model, optimizer, source=[long, *documents()], quick=True)
    with pytest.warns(UserWarning, match="No row of the first step holds two"):
        train(model, optimizer, loss=lambda *_: model(torch.tensor([long[:20]]), torch.tensor([long[1:21]]))[1])
    train(model, optimizer)
    assert guard.report


def test_a_check_in_the_script_is_no_part_of_a_step(watch):
    model = GPT()
    optimizer = sgd(model)
    guard = watch(model, optimizer, quick=True)
    for _ in range(2):
        probes.check(model, {"idx": torch.tensor([[9, 8, EOT, 7, 6, EOT]])}, [3, 3], causal=True)
        train(model, optimizer)
    assert guard.report and guard.report["train"].measures["watched"]["batches"] == 2


@pytest.mark.long
def test_the_steps_of_a_compiled_function_are_named_as_unseen(watch):
    model = GPT()
    optimizer = sgd(model)
    guard = watch(model, optimizer, quick=True)
    batch = stream_batch(0)

    @torch.compile(backend="eager")
    def step():
        model(*batch)[1].backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(5):
        step()
    assert guard.report and "the steps whose model calls were not seen" in guard.report["train"].not_covered


def test_the_models_own_error_reaches_the_script(watch):
    model = GPT()
    watch(model, sgd(model))
    with pytest.raises(IndexError):
        model(torch.tensor([[VOCABULARY]]))
