"""What crosses between the host and a simulated accelerator, and how often the host waits for it."""

from functools import cache

import peft
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import probes
from fixtures.builders.far_device import FAR, far_device, trainers_on_far_device
from fixtures.builders.models import LENGTHS, batch_for, tiny
from fixtures.builders.repairs import pair
from fixtures.builders.trainers import dpo_trainer, sft_trainer
from fixtures.faults.cases import half
from fixtures.faults.losses import LOSSES
from probes.loss.objective import objective_of
from probes.loss.probe import probe_loss
from probes.runtime.build_call import new_call
from probes.studies.ab.arms import on_device

#: Both directions together, for each token of the row and each forward pass. One hidden state of the narrowest
#: model here takes 192.
BYTES_A_TOKEN = 128
#: Larger models round otherwise, which may cost a pass more.
SLACK = 1.15


def labelled(mode="position-ids", lengths=LENGTHS, dtype=torch.float32):
    batch = batch_for(mode, lengths, dtype=dtype)
    starts = batch_for(lengths=lengths)["position_ids"] == 0
    return batch | {"labels": batch["input_ids"].masked_fill(starts, -100)}


def whole_check(model, batch, lengths):
    assert probes.check(model, batch, lengths).status == 0


def loss_probe(model, batch, lengths):
    call = new_call(model, batch, lengths)
    judged = call.run_preserving_state(lambda: probe_loss(objective_of(call), 0, quick=False))
    assert judged.reference is not None and not judged.findings and judged.figure_data(quote_tokens=False)


@cache
def traffic_of(work, lengths=tuple(LENGTHS), buffers=0, plant=None, **sizes):
    """The traffic of `work` on a clean batch with labels, and its bytes for each token and pass."""
    model = tiny(**sizes)
    passes = []
    for number in range(buffers):
        model.register_buffer(f"unused_{number}", torch.zeros(3))
    model.model.embed_tokens.register_forward_hook(lambda *_: passes.append(1))
    if plant:
        model.model.norm.register_forward_hook(plant)
    with far_device():
        model = model.to(FAR)
        batch = on_device(labelled(lengths=list(lengths)), FAR)
    with far_device() as traffic:
        work(model, batch, list(lengths))
    assert not traffic.refused
    return traffic, (traffic.to_host + traffic.to_device) / sum(lengths) / len(passes)


each_work = pytest.mark.parametrize("work", [loss_probe, whole_check])


@each_work
@pytest.mark.parametrize("larger", [{"hidden_size": 384}, {"vocab_size": 4160}], ids=["width", "vocabulary"])
@pytest.mark.sampled(2, rest="long")
def test_bytes_do_not_grow_with_the_model(work, larger):
    (small, _) = traffic_of(work)
    (large, each) = traffic_of(work, **larger)
    grown = (large.bytes_at - small.bytes_at).most_common(3)
    assert large.to_host <= SLACK * small.to_host and large.to_device <= SLACK * small.to_device, grown
    assert each < BYTES_A_TOKEN, large.bytes_at.most_common(3)


@pytest.mark.parametrize("larger", [{"num_hidden_layers": 12}, {"buffers": 30}], ids=["layers", "buffers"])
@pytest.mark.sampled(2, rest="long")
def test_syncs_do_not_grow_with_the_model(larger):
    (small, _) = traffic_of(whole_check)
    (large, _) = traffic_of(whole_check, **larger)
    assert large.syncs <= SLACK * small.syncs, (large.syncs_at - small.syncs_at).most_common(3)


def test_the_loss_probes_own_syncs_do_not_grow_with_the_examples():
    found = [traffic_of(loss_probe, lengths)[0].syncs_at for lengths in ((9, 6, 7), (9, 6, 7) * 8)]
    few, many = (sum(count for line, count in each.items() if line.startswith("probes/loss/")) for each in found)
    assert 0 < many <= few, found[1]


def test_a_copy_of_the_hidden_states_would_be_noticed():
    def copy_to_host(module, args, hidden):
        hidden.detach().cpu()

    (small, each), (large, _) = (traffic_of(loss_probe, plant=copy_to_host, hidden_size=size) for size in (48, 384))
    assert each > BYTES_A_TOKEN and large.to_host > 4 * small.to_host


@pytest.mark.parametrize(
    "use, to_host, to_device, syncs",
    [
        (lambda x: (x * torch.tensor(2.0) + torch.ones_like(x)).to(x.device, torch.float64), 0, 0, 0),
        (lambda x: x + torch.rand(6, generator=torch.Generator(x.device), device=x.device), 0, 0, 0),
        (lambda x: x.cpu().numpy(), 24, 0, 1),
        (lambda x: x.tolist(), 24, 0, 1),
        (lambda x: (x[0].item(), float(x[1]), int(x[2]), bool(x[3])), 16, 0, 4),
        (lambda x: (torch.equal(x, x), x.nonzero(), x[x > 0]), 24, 0, 3),
        (lambda x: torch.zeros(6).copy_(x), 24, 0, 1),
        (lambda x: torch.ones(6).to(x) + torch.tensor([1.0], device=x.device), 0, 28, 0),
        (lambda x: x[torch.tensor([0, 1])] + x[:2], 0, 16, 0),
    ],
)
def test_the_counter(use, to_host, to_device, syncs):
    with far_device() as traffic:
        use(torch.ones(6, device=FAR))
    assert (traffic.to_host, traffic.to_device, traffic.syncs) == (to_host, to_device, syncs)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + torch.ones(6),
        lambda x: x.sum() * torch.ones(6),
        lambda x: x.cpu() + x,
        lambda x: x.numpy(),
        lambda x: torch.ones(6)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.__setitem__(torch.tensor([0, 1]), torch.ones(2)),
        lambda x: torch.rand(6, generator=torch.Generator(), device=x.device),
        lambda x: torch.rand(6, generator=torch.Generator(x.device)),
    ],
)
def test_the_device_refuses_what_cuda_does(use):
    with far_device() as traffic, pytest.raises((RuntimeError, TypeError)):
        use(torch.ones(6, device=FAR))
    assert len(traffic.refused) == 1


def test_the_backward_pass_is_on_the_device_too():
    with far_device() as traffic:
        leaf = torch.ones(6, device=FAR, requires_grad=True)
        seen = []
        middle = checkpoint(lambda x: (x + torch.ones(6, device=x.device)).sin(), leaf, use_reentrant=False)
        middle.register_hook(lambda gradient: seen.append(gradient.cpu()))
        middle.exp().sum().backward()
        assert leaf.grad.device == FAR and seen[0].device != FAR
    assert (traffic.to_host, traffic.syncs) == (24, 1)


def with_lora():
    return peft.get_peft_model(tiny(), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)).train()


@pytest.mark.parametrize(
    "build, mode",
    [
        (tiny, "naive"),
        pytest.param(tiny, "block-mask", marks=pytest.mark.slow),
        (half(attn="flash_attention_2"), "varlen"),
        (lambda: tiny(attention_dropout=0.1).train(), "position-ids"),
        pytest.param(with_lora, "position-ids", marks=pytest.mark.slow),
    ],
    ids=["leaking", "block mask", "flash in bfloat16", "dropout", "LoRA"],
)
@pytest.mark.sampled(2, rest="long")
@pytest.mark.long
def test_a_check_finds_the_same_on_the_device(build, mode):
    model = build()
    batch = labelled(mode, dtype=model.dtype)
    wanted = probes.check(model, batch, LENGTHS, explain=True)
    with far_device() as traffic:
        result = probes.check(model.to(FAR), on_device(batch, FAR), LENGTHS, explain=True)
    assert not traffic.refused
    assert (result.verdict, result.codes) == (wanted.verdict, wanted.codes), result


@pytest.mark.parametrize(
    "build",
    [
        lambda: sft_trainer(packing=True),
        pytest.param(dpo_trainer, marks=pytest.mark.slow),
        lambda: LOSSES[0].build(True),
    ],
    ids=["SFT", "DPO", "a faulty loss"],
)
@pytest.mark.sampled(2, rest="long")
@pytest.mark.long
def test_a_trainers_check_finds_the_same_on_the_device(build):
    wanted = probes.check_trainer(build())["train"]
    with far_device() as traffic, trainers_on_far_device():
        trainer = build()
        result = probes.check_trainer(trainer)["train"]
        assert trainer.model.device == FAR
    assert not traffic.refused
    assert (result.verdict, result.codes) == (wanted.verdict, wanted.codes), result


@pytest.mark.parametrize("name", ["lfm2", "mpt", "openai-gpt", "bloom"])
@pytest.mark.sampled(4, rest="long")
def test_a_repaired_model_keeps_its_tensors_on_the_device(name):
    rows = [[9, 1, 20], [6, 5]]
    model = pair(name)[1]
    wanted = model(**batch_for(lengths=rows)).logits[0]
    with far_device() as traffic:
        model = model.to(FAR)
        for mode in ("position-ids", "varlen", "block-mask", "segment-mask"):
            logits = model(**on_device(batch_for(mode, rows), FAR)).logits
            logits.sum().backward()
            torch.testing.assert_close(logits[0].cpu(), wanted)
    assert not traffic.refused
