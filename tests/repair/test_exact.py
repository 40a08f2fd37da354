"""A repaired pack against the unrepaired model, run on each example alone."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from fixtures.builders.repairs import ALL_MODELS, MODELS, Recurrent, hybrid, pair
from fixtures.oracles.repair import alone, gap, gaps, gradients, packed
from probes.layout.layout import Layout
from probes.layout.modes import separation
from probes.runtime.kernels import reference_kernels

ROUNDING = 2e-5
ROWS = [[5, 1, 17, 9, 1], [12, 12, 3]]
WAYS = ["positions", "offsets", "seq_idx", "numbers", "ones", "cache", "square", "default cache", "keys", "from 2"]


def marked(owner, way, causal=True):
    """A batch whose boundaries are marked in this one way, and whose padding is marked where it can be."""
    layout = Layout.parse(owner, owner.shape)

    def of(mode, key):
        return {key: separation(mode, layout, dtype=torch.float32, device="cpu", causal=causal)[key]}

    positions = of("position-ids", "position_ids")
    square = of("block-mask", "attention_mask")["attention_mask"]
    marks = {
        "positions": positions,
        "offsets": of("varlen", "cu_seq_lens_q"),
        "seq_idx": of("varlen", "seq_idx"),
        "numbers": of("segment-mask", "attention_mask"),
        "ones": positions | {"attention_mask": layout.real.long()},
        "cache": positions | {"use_cache": True},
        "square": {"attention_mask": square},
        "keys": {"attention_mask": (square == 0) & layout.real[:, None, None]} | positions,
        "from 2": {"position_ids": positions["position_ids"] + 2, "attention_mask": layout.real.long()},
        "default cache": positions | {"use_cache": None},
    }
    ids = torch.randint(20, 250, owner.shape, generator=torch.Generator().manual_seed(owner.numel()))
    return {"input_ids": ids, "use_cache": False} | marks[way]


@st.composite
def layouts(draw):
    """Rows of examples, with padding before, between or after them. The first row is packed."""
    stretch = st.tuples(st.sampled_from([0, 0, 0, 1, 3]), st.sampled_from([1, 1, 2, 3, 5, 8, 9, 19]))
    rows = [draw(st.lists(stretch, min_size=2, max_size=5))]
    rows += draw(st.lists(st.lists(stretch, min_size=0, max_size=3), max_size=2))
    numbers = [[n for place, (pad, size) in enumerate(row) for n in [-1] * pad + [place] * size] for row in rows]
    width = max(map(len, numbers))
    return torch.tensor([row + [-1] * (width - len(row)) for row in numbers])


@st.composite
def one_example_a_row(draw):
    """Rows of one example, with or without padding on either side."""
    width = draw(st.sampled_from([1, 2, 9, 19]))
    rows = []
    for _ in range(draw(st.integers(1, 3))):
        before = min(draw(st.sampled_from([0, 0, 1, 5])), width - 1)
        after = min(draw(st.sampled_from([0, 0, 1, 7])), width - before - 1)
        rows.append([-1] * before + [0] * (width - before - after) + [-1] * after)
    return torch.tensor(rows)


@pytest.mark.parametrize(
    "name, rows", [*((name, layouts) for name in MODELS), *((name, one_example_a_row) for name in ALL_MODELS)]
)
@pytest.mark.sampled(11, rest="long")
def test_any_layout_in_any_form(name, rows):
    plain, repaired = pair(name)

    @settings(max_examples=12)
    @given(rows(), st.sampled_from(WAYS))
    def agrees(owner, way):
        batch = marked(owner, way, causal=name not in ("roberta encoder", "xlnet"))
        assert max(gaps(plain, repaired, batch, owner)) < ROUNDING

    agrees()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
def test_each_form_of_marks(name, way):
    owner = Layout.parse(ROWS, (2, 35)).owner
    assert max(gaps(*pair(name), marked(owner, way), owner)) < ROUNDING


@pytest.mark.parametrize("name", [name for name in MODELS if name != "llama"])
@pytest.mark.sampled(7, rest="long")
def test_the_brute_force_sees_the_fault_and_the_probes_see_the_repair(name):
    plain, repaired = pair(name)
    assert min(gaps(plain, copy.deepcopy(plain), batch_for(), LENGTHS)) > 100 * ROUNDING
    result = probes.check(repaired, batch_for(), LENGTHS)
    assert result.verdict == "isolated" and result.measures["gradient_pairs"] == 12, result


@pytest.mark.parametrize("lengths", [[30, 18], [48] * 2, [[2, 1]] * 3, [[3, 1]] * 4, [12] * 4])
@pytest.mark.parametrize("name", ["lfm2", "leaky mixtral", "bloom", "openai-gpt"])
def test_sizes_that_equal_the_models_own(name, lengths):
    """The models are 48 wide, with 4 heads of 12."""
    assert max(gaps(*pair(name), batch_for(lengths=lengths), lengths)) < ROUNDING


@pytest.mark.parametrize("lengths", [[13], [1], [[13], [8]]])
@pytest.mark.parametrize("name", ["lfm2", "mamba2", "bloom"])
def test_a_packers_batch_with_one_example_a_row(name, lengths):
    batch = batch_for("varlen", lengths)
    numbered = {
        "input_ids": batch["input_ids"],
        "attention_mask": Layout.parse(lengths, batch["input_ids"].shape).owner + 1,
    }
    for each in (batch, numbered):
        assert max(gaps(*pair(name), each, lengths)) < ROUNDING


@pytest.mark.parametrize(
    "name, way, owner",
    [
        ("roberta encoder", "positions", [[0] * 9]),
        ("mistral", "square", [[0] * 19]),
        ("mistral", "keys", [[-1] * 3 + [0] * 16]),
        ("openai-gpt", "from 2", [[0] * 9]),
        ("marian", "ones", [[-1] * 3 + [0] * 6, [0] * 9]),
    ],
)
def test_rows_of_one_example_that_the_model_misreads(name, way, owner):
    plain, repaired = pair(name)
    owner = torch.tensor(owner)
    batch = marked(owner, way, causal=name != "roberta encoder")
    assert min(gaps(plain, copy.deepcopy(plain), batch, owner)) > 100 * ROUNDING
    assert max(gaps(plain, repaired, batch, owner)) < ROUNDING


def test_the_boundaries_in_a_flex_block_mask():
    owner = Layout.parse(LENGTHS, (1, 40)).owner[0]
    mask = create_block_mask(lambda b, h, q, k: (owner[q] == owner[k]) & (q >= k), None, None, 40, 40, "cpu")
    batch = {"input_ids": batch_for()["input_ids"], "attention_mask": mask}
    assert max(gaps(*pair("lfm2"), batch, LENGTHS)) < ROUNDING


def test_embeddings_in_place_of_ids():
    for plain, repaired in map(pair, ("lfm2", "bloom")):
        batch = batch_for()
        vectors = plain.get_input_embeddings()(batch["input_ids"])
        found = repaired(inputs_embeds=vectors, position_ids=batch["position_ids"]).logits[0]
        assert gap(found, alone(plain, batch, LENGTHS)[0]) < ROUNDING


def test_flash_attention_is_given_offsets_for_several_rows():
    plain = hybrid()
    repaired = hybrid(attn="flash_attention_2")
    probes.isolate(repaired)
    assert probes.check(repaired, batch_for(lengths=ROWS), ROWS).verdict == "isolated"
    with reference_kernels("flash_attention_2", torch.device("cpu")):
        assert max(gaps(plain, repaired, batch_for(lengths=ROWS), ROWS)) < ROUNDING


def checkpointed(model, kind):
    if kind == "wrapper":
        for index, layer in enumerate(model.model.layers):
            model.model.layers[index] = checkpoint_wrapper(layer)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    return model.train()


@pytest.mark.parametrize(
    "name, kind",
    [
        *((name, kind) for name in ("lfm2", "leaky mixtral", "bloom") for kind in ("reentrant", "plain")),
        ("lfm2", "wrapper"),
    ],
)
def test_checkpointing_with_several_forward_passes_before_the_backward(name, kind):
    plain, repaired = pair(name)
    checkpointed(repaired, kind)
    layouts = [[9, 6, 20, 5], [40], [3, 30, 7], [20, 20]]  # One shape, so that a mix-up raises nothing.
    found = sum(packed(repaired, batch_for(lengths=each), each)[1] for each in layouts)
    wanted = sum(alone(plain, batch_for(lengths=each), each)[1] for each in layouts)
    assert gap(gradients(repaired, found), gradients(plain, wanted)) < ROUNDING


def test_forward_passes_on_several_threads_are_not_mixed_up():
    plain, repaired = pair("lfm2")
    checkpointed(repaired, "reentrant")

    def on_a_thread(lengths):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(packed, repaired, batch_for(lengths=lengths), lengths).result()[1]

    for lengths in ([7, 3, 9], [4, 12, 3]):
        wanted = gradients(plain, alone(plain, batch_for(lengths=lengths), lengths)[1])
        assert gap(gradients(repaired, on_a_thread(lengths)), wanted) < ROUNDING
    with pytest.raises(probes.RepairError, match="several threads"):
        (on_a_thread([7, 3, 9]) + on_a_thread([4, 12, 3])).backward()


def test_a_model_of_ones_own_under_a_checkpoint():
    class Checkpointing(Recurrent):
        def forward(self, tokens):
            mixed = checkpoint(lambda hidden: self.gru(hidden)[0], self.words(tokens), use_reentrant=False)
            return SimpleNamespace(logits=self.out(mixed))

    plain = Checkpointing()
    repaired = Checkpointing()
    batch = batch_for()
    probes.isolate(repaired, causal=True)
    found = repaired(batch["input_ids"], position_ids=batch["position_ids"]).logits.square().sum()
    wanted = sum(plain(ids).logits.square().sum() for ids in batch["input_ids"].split(LENGTHS, 1))
    assert gap(gradients(repaired, found), gradients(plain, wanted)) < ROUNDING


def test_merging_an_adapter_that_holds_a_copy_of_the_repaired_module():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["layers.0.conv"])
    repaired = peft.get_peft_model(hybrid(), config)
    probes.isolate(repaired)
    assert gaps(hybrid(), repaired.merge_and_unload().requires_grad_(), batch_for(), LENGTHS)[0] < ROUNDING


def test_a_checkpoint_inside_a_reentrant_one_is_refused():
    _, repaired = pair("lfm2")
    repaired.model.layers[0].conv = checkpoint_wrapper(repaired.model.layers[0].conv, CheckpointImpl.NO_REENTRANT)
    loss = packed(checkpointed(repaired, "reentrant"), batch_for(), LENGTHS)[1]
    with pytest.raises(probes.RepairError, match="use_reentrant=False"):
        loss.backward()


@pytest.mark.parametrize("order", ["repair first", "adapter first"])
@pytest.mark.parametrize("name", ["lfm2", "bloom"])
@pytest.mark.sampled(4, rest="long")
def test_lora(name, order):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    if order == "repair first":
        plain, repaired = pair(name)
        repaired = adapted(repaired)
    else:
        plain = hybrid() if name == "lfm2" else tiny("bloom", attn="eager", num_hidden_layers=1)
        repaired = adapted(copy.deepcopy(plain))
        assert set(probes.isolate(repaired).modules) <= dict(repaired.named_modules()).keys()
    assert max(gaps(adapted(plain), repaired, batch_for(lengths=ROWS), ROWS)) < ROUNDING


def test_an_adapter_on_the_repaired_module_itself():
    class Convolving(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.words = nn.Embedding(260, 16)
            self.conv = nn.Conv1d(16, 260, 3, padding=1)

        def forward(self, input_ids, use_cache=None):
            return SimpleNamespace(logits=self.conv(self.words(input_ids).mT).mT)

    plain = Convolving()
    repaired = Convolving()
    assert list(probes.isolate(repaired, causal=False).modules) == ["conv"]
    for model in (plain, repaired):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["conv"], init_lora_weights=False), model)
    assert max(gaps(plain, repaired, batch_for(), LENGTHS)) < ROUNDING


@pytest.mark.parametrize("name", ["lfm2", "mpt", "bloom"])
def test_autocast(name):
    plain, repaired = pair(name)
    with torch.autocast("cpu", torch.bfloat16):
        assert max(gaps(plain, repaired, batch_for(), LENGTHS)) < 0.05
        assert probes.check(repaired, batch_for(), LENGTHS, quick=True).verdict == "isolated"


@pytest.mark.parametrize("name", ["minimax", "leaky mixtral"])
@pytest.mark.parametrize("way", ["ones", "numbers"])
@pytest.mark.sampled(2, rest="long")
def test_router_losses_and_other_outputs_are_those_of_a_padded_batch(name, way):
    plain, repaired = pair(name)
    for model in (plain, repaired):
        model.set_attn_implementation("eager")
    layout = Layout.parse(ROWS, (2, 35))
    batch = marked(layout.owner, way)
    asked = {"output_router_logits": True, "output_hidden_states": True, "output_attentions": True}
    ids = torch.nn.utils.rnn.pad_sequence([batch["input_ids"].flatten()[each] for each in layout.tokens], True)
    found = repaired(**batch, **asked)
    wanted = plain(ids, attention_mask=(ids > 0).long(), use_cache=False, **asked)
    torch.testing.assert_close(found.aux_loss, wanted.aux_loss)
    for key in ("router_logits", "hidden_states"):
        for ours, theirs in zip(found[key], wanted[key], strict=True):
            ours = ours.reshape(70, -1)[layout.real.flatten()]
            theirs = theirs.reshape(ids.numel(), -1)
            assert gap(ours, theirs[ids.flatten() > 0]) < ROUNDING
    assert len(found.attentions) == len(wanted.attentions)
    for ours, theirs in zip(found.attentions, wanted.attentions, strict=True):
        if ours.shape[-1] == 35:  # The third example, in columns 6 to 22.
            assert gap(ours[0, :, 6:23, 6:23], theirs[2]) < ROUNDING and not ours[0, :, 6:23, :6].any()


def test_a_long_scan_runs_in_short_chunks_and_keeps_its_setting():
    plain = tiny("mamba2", attn="eager", num_hidden_layers=1, num_heads=4, head_dim=24, n_groups=1, state_size=8)
    repaired = copy.deepcopy(plain)
    seen = []
    probes.isolate(repaired)
    mixer = repaired.backbone.layers[0].mixer
    mixer.in_proj.register_forward_hook(lambda *_: seen.append(mixer.chunk_size))
    assert max(gaps(plain, repaired, batch_for(lengths=[70, 300, 5]), [70, 300, 5])) < ROUNDING
    assert (set(seen), mixer.chunk_size) == ({64}, 256)


@pytest.mark.long
@pytest.mark.parametrize("name", ["lfm2", "bloom"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled(name, checkpointing):
    plain, repaired = pair(name)
    compiled = torch.compile(checkpointed(repaired, "plain") if checkpointing else repaired, backend="aot_eager")
    for lengths in (LENGTHS, [3, 30, 7], [40], ROWS):
        assert max(gaps(plain, compiled, batch_for(lengths=lengths), lengths)) < ROUNDING
    torch.compiler.reset()
