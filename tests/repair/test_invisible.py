"""What a repair leaves as it was, and the batches that it refuses."""

import copy
import inspect
import pickle
from types import MethodType

import pytest
import torch
import transformers
from accelerate.utils import extract_model_from_parallel

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from fixtures.builders.repairs import hybrid, pair
from fixtures.oracles.repair import gaps
from probes.layout.pytrees import is_cache

IDS = torch.randint(20, 250, (2, 9), generator=torch.Generator().manual_seed(0))
LEFT = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
NAMES = ["llama", "mpt", "lfm2", "mamba2", "bloom"]


def attributes(model):
    return [(name, sorted(vars(module))) for name, module in model.named_modules()]


@pytest.mark.parametrize("name", NAMES)
def test_unpacked_batches_and_generation_keep_every_bit(name):
    plain, repaired = pair(name)
    positions = (LEFT.cumsum(1) - 1).masked_fill(LEFT == 0, 1)
    for more in (
        {},
        {"attention_mask": LEFT.flip(1)},
        {"attention_mask": LEFT, "position_ids": positions},
        {"position_ids": torch.arange(9)[None] * 2},
        {"position_ids": torch.tensor([[0, 1, 2, 2, 2, 3, 4, 5, 6]]), "attention_mask": torch.ones_like(IDS)},
    ):
        assert torch.equal(plain(IDS, **more).logits, repaired(IDS, **more).logits)
    options = {"attention_mask": LEFT, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for more in ({}, {"num_beams": 2}, {"use_cache": False}, *[{"cache_implementation": "static"}] * (name == "llama")):
        first, second = (torch.stack(model.generate(IDS, **options, **more).logits) for model in (plain, repaired))
        assert torch.equal(first, second)


@pytest.mark.parametrize("name", ["mistral", "lfm2", "marian"])
def test_ordinary_batches_with_positions_keep_their_bits_and_their_cache(name):
    plain, repaired = pair(name)
    for mask in (torch.ones_like(IDS), LEFT.flip(1)):
        batch = {"attention_mask": mask, "position_ids": torch.arange(9)[None], "use_cache": True}
        found = repaired(IDS, **batch)
        assert torch.equal(found.logits, plain(IDS, **batch).logits)
        assert any(map(is_cache, found.values()))
    with torch.no_grad():
        prefill = repaired(IDS, attention_mask=LEFT, position_ids=(LEFT.cumsum(1) - 1).clamp(min=0), use_cache=True)
    assert any(map(is_cache, prefill.values()))


def test_a_padded_square_mask_is_not_taken_for_a_pack():
    plain, repaired = pair("llama")
    sees = torch.ones(9, 9, dtype=torch.bool).tril() & LEFT.bool()[:, None, None]
    biased = (-0.1 * (torch.arange(9)[:, None] - torch.arange(9))).masked_fill(~sees, torch.finfo().min)
    for mask in (sees, sees | ~sees.any(-1, keepdim=True), biased):
        batch = {"attention_mask": mask, "position_ids": (LEFT.cumsum(1) - 1).clamp(min=0)}
        assert torch.equal(plain(IDS, **batch).logits, repaired(IDS, **batch).logits)


def test_weights_checkpoints_and_the_signature(tmp_path):
    plain, repaired = pair("lfm2")
    assert inspect.signature(repaired.forward) == inspect.signature(plain.forward)
    assert repr(plain) == repr(repaired) and list(plain.state_dict()) == list(repaired.state_dict())
    for name, model in (("plain", plain), ("repaired", repaired)):
        model.save_pretrained(tmp_path / name)
    saved = [{file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("plain", "repaired")]
    assert saved[0] == saved[1]


def test_finding_a_repair_and_removing_it_leave_nothing():
    model = hybrid(attention_dropout=0.1)
    state = torch.get_rng_state()
    before = attributes(model)
    logits = model(**batch_for()).logits
    probes.isolate(model)
    repair = probes.isolate(model)
    assert list(repair.modules) == ["model.layers.0.conv", "model.layers.2.conv"]
    assert not model.training and all(p.grad is None for p in model.parameters())
    assert torch.equal(state, torch.get_rng_state())
    repair.remove()
    repair.remove()
    assert attributes(model) == before and torch.equal(model(**batch_for()).logits, logits)


def test_a_copy_is_repaired_and_uses_its_own_weights():
    plain = hybrid()
    model = copy.deepcopy(plain)
    repair = probes.isolate(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    repair.remove()
    for parameter in model.parameters():
        parameter.data.zero_()
    for each in copies:
        assert max(gaps(plain, each, batch_for(), LENGTHS)) < 2e-5


def wrapped_as_accelerate_does(model):
    inner = model.forward.__func__
    model._original_forward = model.forward

    def forward(self, *args, **kwargs):
        return inner(self, *args, **kwargs)

    forward.__wrapped__ = inner
    model.forward = MethodType(forward, model)


@pytest.mark.parametrize("steps", ["repair wrap", "wrap repair", "repair wrap repair"])
@pytest.mark.sampled(3)
def test_another_librarys_wrapper(steps):
    plain = tiny("bloom", attn="eager", num_hidden_layers=1)
    model = copy.deepcopy(plain)
    for step in steps.split():
        if step == "repair":
            repair = probes.isolate(model)
        else:
            wrapped_as_accelerate_does(model)
    assert "input_ids" in inspect.signature(model.forward).parameters
    unwrapped = extract_model_from_parallel(copy.deepcopy(model), keep_fp32_wrapper=False)
    for each in (model, copy.deepcopy(model), unwrapped):
        assert max(gaps(plain, each, batch_for(), LENGTHS)) < 2e-5
    repair.remove()
    assert torch.equal(model(**batch_for()).logits, plain(**batch_for()).logits)


@pytest.mark.parametrize("name, path", [("lfm2", "model.layers.0.conv"), ("bloom", "transformer")])
def test_a_forward_that_is_replaced_later_is_repaired_too(name, path):
    plain, repaired = pair(name)
    module = repaired.get_submodule(path)
    module.forward = MethodType(type(module).forward, module)
    assert max(gaps(plain, repaired, batch_for(), LENGTHS)) < 2e-5


def test_the_backbone_may_be_called_by_itself():
    plain, repaired = pair("bloom")
    batch = batch_for()
    found = repaired.base_model(**batch).last_hidden_state[0, 9:15]
    torch.testing.assert_close(found, plain.base_model(batch["input_ids"][:, 9:15]).last_hidden_state[0])


def with_prefix():
    mask = batch_for("bool-mask")["attention_mask"]
    mask[..., 0, 1] = True
    return {"attention_mask": mask}


@pytest.mark.parametrize(
    "more, message",
    [
        ({"attention_mask": (torch.arange(40) != 3).long()[None]}, "inside an example, at row 0, token 3"),
        (with_prefix(), "says more than where the examples are"),
        ({"attention_mask": batch_for("block-mask")["attention_mask"] - torch.arange(40.0)}, "says more than"),
        ({"past_key_values": transformers.DynamicCache()}, "cannot use a cache"),
        ({"cu_seq_lens_q": torch.tensor([0, 9, 50])}, "ends at 50"),
    ],
)
def test_a_pack_that_cannot_be_kept_apart_is_refused(more, message):
    plain, repaired = pair("lfm2")
    with pytest.raises(probes.RepairError, match=message):
        repaired(**batch_for() | more)
    assert max(gaps(plain, repaired, batch_for(), LENGTHS)) < 2e-5
