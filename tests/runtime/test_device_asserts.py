"""On CUDA an index out of range ends the process. No trial may make one, on a simulated device that dies likewise."""

import json
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional

import probes
from fixtures.builders.far_device import FAR, far_device, trainers_on_far_device
from fixtures.builders.models import LENGTHS, batch_for, byte_tokenizer, tiny
from fixtures.builders.repairs import hybrid
from fixtures.builders.trainers import plain_trainer, sft_trainer
from probes import leak
from probes.models import loading
from probes.models.media.image_examples import image_examples_for
from probes.runtime.index_checks import checked_launches
from probes.studies.ab.arms import on_device

FLASH = "flash_attention_2"
each_backend = pytest.mark.parametrize(
    "backend", [FLASH, *(pytest.param(name, marks=pytest.mark.slow) for name in ("sdpa", "eager", "flex_attention"))]
)


@contextmanager
def surviving():
    with far_device() as traffic, trainers_on_far_device():
        yield
    assert traffic.death is None


def check_on_device(model, batch, **options):
    with surviving():
        return probes.check(model.to(FAR), on_device(batch, FAR), LENGTHS, **options)


#: Each takes a 3 × 4 tensor and one index, and has the lowest and the highest index that it allows.
INDEXING = {
    "embedding": (lambda x, i: functional.embedding(i, x), 0, 2),
    "embedding_bag": (lambda x, i: functional.embedding_bag(i[None], x), 0, 2),
    "rows": (lambda x, i: x[i], -3, 2),
    "columns": (lambda x, i: x[..., i], -4, 3),
    "after a mask": (lambda x, i: x[x[:, 0] > 0, i], -4, 3),
    "assignment": (lambda x, i: x.__setitem__((slice(None), i), 0.0), -4, 3),
    "gather": (lambda x, i: x.gather(-1, i[None]), 0, 3),
    "scatter": (lambda x, i: x.scatter_(0, i[None], 0.0), 0, 2),
    "index_select": (lambda x, i: x.index_select(1, i), 0, 3),
    "index_add": (lambda x, i: x.index_add_(0, i, x[:1].clone()), 0, 2),
    "take": (lambda x, i: x.take(i), -12, 11),
    "cross_entropy": (lambda x, i: functional.cross_entropy(x[:1], i), 0, 3),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_checked_before_the_kernel_that_it_would_kill(name):
    operation, lowest, highest = INDEXING[name]

    def run(index):
        operation(torch.ones(3, 4, device=FAR), torch.tensor([index], device=FAR))

    with surviving(), checked_launches():
        run(lowest)
        run(highest)
        for index in (lowest - 1, highest + 1):
            with pytest.raises(IndexError, match=f"index {index} is out of range"):
                run(index)


def test_the_device_stays_dead_after_an_index_error():
    with far_device() as traffic:
        values = torch.ones(3, device=FAR)
        with pytest.raises(IndexError):  # The host checks a plain number.
            values[3]
        assert traffic.death is None
        for work in (lambda: values[torch.tensor([3], device=FAR)], lambda: values + 1, values.cpu):
            with pytest.raises(RuntimeError, match="device-side assert"):
                work()
        assert torch.ones(3).sum() == 3


@each_backend
@pytest.mark.sampled(3, rest="long")
@pytest.mark.long
def test_the_leak_command(backend, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(loading, "choose_device", lambda _: FAR)
    modes = ["--mode", "block-mask", "--mode", "naive", "--quick"] if backend == FLASH else []
    with surviving():
        leak.main(["llama", "--tiny", "--attn", backend, *modes, "--no-figures", "--json", "--out", str(tmp_path)])
    verdicts = {result["name"]: result["verdict"] for result in json.loads(capsys.readouterr().out)["results"]}
    assert verdicts["naive"] == "leaks"
    assert verdicts["block-mask"] == ("unsupported" if backend == FLASH else "isolated")
    assert "inconclusive" not in verdicts.values()


@pytest.mark.slow
@each_backend
@pytest.mark.sampled(3, rest="long")
def test_the_guard(backend):
    with surviving():
        trainer = sft_trainer(tiny(attn=backend).to(FAR), packing=True, packing_strategy="wrapped")
        trainer.add_callback(probes.PackingGuard())
        with pytest.raises(probes.PackingError) as stopped:
            trainer.train()
    assert stopped.value.report["train"].verdict == "leaks"


@each_backend
@pytest.mark.long
def test_isolate(backend):
    with surviving():
        assert probes.isolate(hybrid(attn=backend).to(FAR)).remedy == "modules"


@pytest.mark.parametrize("backend", ["flash_attention_3", "kernels-community/flash-attn2"])
def test_a_users_4d_mask_under_any_flash_kernel(backend):
    result = check_on_device(tiny(attn=backend), batch_for("block-mask"), diagnose=False)
    assert result.verdict == "unsupported" and "only a 2D padding mask" in result.findings[0].message


@pytest.mark.slow
def test_a_trainers_own_4d_mask_under_flash():
    def block_masked(features):
        batch, _ = probes.pack([feature["input_ids"] for feature in features], "block-mask")
        return batch | {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)}

    with surviving():
        trainer = plain_trainer(tiny(attn=FLASH).to(FAR), collator=block_masked)
        trainer.eval_dataset = None
        assert probes.check_trainer(trainer)["train"].verdict == "unsupported"


def test_a_4d_mask_that_never_reaches_flash_is_probed():
    def without_mask(model, batch):
        return model(**batch | {"attention_mask": None})

    assert check_on_device(tiny(attn=FLASH), batch_for("block-mask"), call=without_mask).verdict == "isolated"


def test_offsets_past_the_tokens_under_flash():
    batch = batch_for("varlen")
    batch["cu_seq_lens_k"] = 2 * batch["cu_seq_lens_k"]
    result = check_on_device(tiny(attn=FLASH), batch, diagnose=False)
    assert result.verdict == "unsupported" and "cu_seqlens_k runs to 80" in result.findings[0].message


def test_offsets_past_the_tokens_of_any_varlen_operation():
    @torch.library.custom_op("probes_tests::varlen", mutates_args=())
    def varlen(q: torch.Tensor, k: torch.Tensor, cu_seqlens_q: torch.Tensor) -> torch.Tensor:
        return q + k

    tokens = torch.ones(5, 2, 4)
    with surviving(), checked_launches():
        assert varlen(tokens, tokens, torch.tensor([0, 2, 5])).shape == tokens.shape
        with pytest.raises(IndexError, match="runs to 6"):
            varlen(tokens, tokens, torch.tensor([0, 2, 6]))


def test_a_solo_run_past_a_table_of_positions():
    """By itself, RoBERTa starts at position 2."""
    model = tiny("roberta", max_position_embeddings=max(LENGTHS))
    assert "solo-failed" in check_on_device(model, batch_for("block-mask", causal=False)).codes


def test_figures_for_a_head_that_scores_fewer_ids_than_are_embedded():
    model = tiny()
    model.lm_head = nn.Linear(48, 100)
    result = check_on_device(model, batch_for(), explain=True)
    assert result.verdict == "isolated" and result.evidence["influence"]["unit"] == "output units"


def test_a_pad_token_that_is_not_in_the_table_is_not_used():
    tokenizer = byte_tokenizer(pad=None)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    batch = batch_for()
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    model = tiny()
    embedded = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: embedded.append(args[0].cpu()))
    assert check_on_device(model, batch, tokenizer=tokenizer).status == 0
    assert any(len(ids) > 1 and (ids == model.config.pad_token_id).any() for ids in embedded)
    assert max(int(ids.max()) for ids in embedded) < tokenizer.pad_token_id


def test_the_search_for_an_images_form_counts_before_it_scatters():
    model = probes.tiny_twin("blip-2", images=True)
    with surviving():
        assert image_examples_for(model.to(FAR)).count == model.config.num_query_tokens
