"""What is loaded by name: the commit on record, adapters, and kernels from the Hub."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations import hub_kernels

import probes
from fixtures.builders.models import LENGTHS, batch_for, byte_tokenizer, tiny
from probes import leak
from probes.errors import InputError
from probes.models import loading
from probes.models.loading import environment
from probes.runtime import kernels, reference_attention
from probes.runtime.state import attributes_kept, entries_kept

OLD = "a" * 40
NEW = "b" * 40
HUB_FLASH = "kernels-community/flash-attn2"
IDS = torch.arange(20, 40)[None]


@pytest.fixture
def cache(tmp_path, model_folder, monkeypatch):
    """An offline cache of the Hub with two commits of org/model, whose weights differ. Its main branch is at NEW."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--org--model"
    for commit in (OLD, NEW):
        shutil.copytree(model_folder, repository / "snapshots" / commit)
    tiny(num_hidden_layers=1).save_pretrained(repository / "snapshots" / OLD)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(NEW)
    (repository / "refs" / "old").write_text(OLD)
    return repository


@pytest.mark.parametrize("options, commit, layers", [({}, NEW, 3), ({"revision": "old"}, OLD, 1)])
def test_the_commit_on_record_is_the_one_that_was_loaded(cache, options, commit, layers):
    model, _ = probes.load("org/model", device="cpu", **options)
    assert (environment(model)["revision"], len(model.model.layers)) == (commit, layers)


def test_a_twin_has_the_commit_of_its_config(cache):
    assert environment(probes.tiny_twin("org/model"))["revision"] == NEW
    assert environment(probes.tiny_twin("llama"))["revision"] is None


def test_the_commit_of_a_users_own_model_is_never_guessed(cache):
    by_name = transformers.AutoModelForCausalLM.from_pretrained("org/model", revision="old")
    by_folder = transformers.AutoModelForCausalLM.from_pretrained(cache / "snapshots" / OLD)
    assert environment(by_name)["revision"] in (None, OLD)
    assert environment(by_folder)["revision"] == OLD


def test_a_folder_has_no_commit_even_if_it_was_saved_from_the_hub(cache, tmp_path):
    for part in probes.load("org/model", device="cpu"):
        part.save_pretrained(tmp_path / "saved")
    assert NEW not in (tmp_path / "saved" / "config.json").read_text()
    assert environment(probes.load(str(tmp_path / "saved"), device="cpu")[0])["revision"] is None


@pytest.mark.hub
def test_the_commit_of_a_real_model():
    from huggingface_hub import hf_hub_download

    name = "distilbert/distilgpt2"
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    for model in (probes.load(name, device="cpu")[0], probes.tiny_twin(name)):
        assert environment(model)["revision"] == commit


def save_adapter(base, folder, tokenizer=None, **settings):
    """Returns the logits of the adapted model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))
    model.save_pretrained(folder, save_embedding_layers=tokenizer is not None)
    return model.eval()(IDS).logits


def edit_adapter(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("beside", ["nothing", "a tokenizer", "a tokenizer with new tokens", "its base"])
def test_an_adapter_is_applied(model_folder, tmp_path, beside):
    own = byte_tokenizer() if "tokenizer" in beside else None
    if "new tokens" in beside:
        own.add_tokens(["<tool>", "<think>"])
    wanted = save_adapter(model_folder, tmp_path, own)
    if beside == "its base":
        shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
        edit_adapter(tmp_path, base_model_name_or_path=str(tmp_path / "gone"))
    model, tokenizer = probes.load(str(tmp_path), device="cpu")
    torch.testing.assert_close(model(IDS).logits, wanted)
    assert not torch.allclose(tiny()(IDS).logits, wanted[..., :260])
    assert (tokenizer.chat_template is None) == (own is not None)
    assert all(value.requires_grad == ("lora_" in name) for name, value in model.model.layers.named_parameters())


def test_an_adapter_with_too_few_weights_is_refused(model_folder, tmp_path):
    save_adapter(model_folder, tmp_path, target_modules=["q_proj"])
    edit_adapter(tmp_path, target_modules=["q_proj", "k_proj"])
    with pytest.raises(InputError, match="no weights for .*k_proj"):
        probes.load(str(tmp_path))


@pytest.mark.parametrize("flags", [[], ["--tiny"]])
def test_the_command_takes_an_adapter(cache, tmp_path, flags):
    folder = tmp_path / "adapter"
    out = tmp_path / "out"
    save_adapter("org/model", folder)
    options = ["--mode", "position-ids", "--quick", "--no-figures", "--device", "cpu", "--out", str(out)]
    assert leak.main([str(folder), *options, *flags]) == 0
    found = json.loads((out / "report.json").read_text())["environment"]
    assert (found["model"], found["revision"]) == (str(folder), None)
    assert (found["base_model"], found["base_revision"]) == ("org/model", NEW)


def test_a_twins_adapter_changes_its_outputs(model_folder, tmp_path):
    save_adapter(model_folder, tmp_path)
    edit_adapter(tmp_path, layers_to_transform=[30], init_lora_weights=True)
    twin = probes.tiny_twin(str(tmp_path))
    adapted = twin(IDS).logits
    assert torch.equal(adapted, probes.tiny_twin(str(tmp_path))(IDS).logits)
    twin.disable_adapters()
    assert not torch.allclose(adapted, twin(IDS).logits)


@pytest.mark.parametrize("load", [probes.load, probes.tiny_twin])
@pytest.mark.parametrize(
    "fault, message",
    [
        ("no peft", "pip install peft"),
        ("base moved", "needs its base model.*gone.*base_model_name_or_path"),
        ("base unnamed", "names no base model"),
        ("not JSON", "adapter_config.json"),
        ("other modules", "adapter.*no_such_layer"),
    ],
)
def test_an_adapter_that_cannot_be_loaded(model_folder, tmp_path, monkeypatch, load, fault, message):
    save_adapter(model_folder, tmp_path)
    if fault == "no peft":
        monkeypatch.setitem(sys.modules, "peft", None)
    elif fault == "not JSON":
        (tmp_path / "adapter_config.json").write_text("{")
    elif fault == "other modules":
        edit_adapter(tmp_path, target_modules=["no_such_layer"])
    else:
        edit_adapter(tmp_path, base_model_name_or_path=str(tmp_path / "gone") if fault == "base moved" else None)
    with pytest.raises(InputError, match=message):
        load(str(tmp_path))


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub's kernels. It has none until `kernel` is set."""
    hub = SimpleNamespace(kernel=None, asked=[])

    def get_kernel(name, **_):
        hub.asked.append(name)
        if hub.kernel is None:
            raise FileNotFoundError("no build for this machine")
        return hub.kernel

    monkeypatch.setattr(hub_kernels, "get_kernel", get_kernel, raising=False)
    tables = (transformers.AttentionInterface, transformers.AttentionMaskInterface)
    with attributes_kept(flash), entries_kept(*(table._global_mapping for table in tables)):
        yield hub


@pytest.fixture
def load_for_cuda(model_folder, monkeypatch):
    """Makes the choices of a CUDA machine that has `kernels` and no flash-attn, and leaves the weights here."""
    if transformers.utils.is_flash_attn_2_available() or not transformers.utils.is_kernels_available():
        pytest.skip("needs the kernels package, and no flash-attn")
    monkeypatch.setattr(loading, "choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(flash, "_flash_varlen_fn", None)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    return lambda attn: probes.load(model_folder, attn=attn, device_map="cpu")[0]


@pytest.mark.parametrize("attn", [HUB_FLASH, "kernels-community/vllm-flash-attn3@main"])
@pytest.mark.parametrize("twin", [False, True])
def test_a_hub_kernel_is_not_downloaded_for_a_cpu(model_folder, hub, attn, twin):
    model = probes.tiny_twin("llama", attn=attn) if twin else probes.load(model_folder, attn=attn, device="cpu")[0]
    assert environment(model)["backend"] == attn and not hub.asked
    verdicts = [probes.check(model, batch_for(mode), LENGTHS, diagnose=False).verdict for mode in ("varlen", "naive")]
    assert verdicts == ["isolated", "leaks"] and not hub.asked


@pytest.mark.parametrize(
    "model_type, attn, message",
    [("llama", "kernels-community/paged-attention", "no flash kernel"), ("bloom", HUB_FLASH, "does not support")],
)
def test_a_hub_kernel_that_cannot_be_stood_in_for(hub, model_type, attn, message):
    with pytest.raises(InputError, match=message):
        probes.tiny_twin(model_type, attn=attn)
    assert not hub.asked


def test_on_cuda_transformers_falls_back_to_the_hubs_kernel(hub, load_for_cuda):
    hub.kernel = SimpleNamespace(
        flash_attn_func=reference_attention.flash_dense, flash_attn_varlen_func=reference_attention.flash_varlen
    )
    backend = environment(load_for_cuda("flash_attention_2"))["backend"]
    assert backend == HUB_FLASH and not kernels.needs_reference(backend, torch.device("cuda"))


def test_on_cuda_the_reference_kernel_comes_last(hub, load_for_cuda):
    backend = environment(load_for_cuda("flash_attention_2"))["backend"]
    assert hub.asked == [HUB_FLASH]
    assert backend == "flash_attention_2" and kernels.needs_reference(backend, torch.device("cuda"))


def test_on_cuda_a_named_kernel_that_is_missing_is_an_error(hub, load_for_cuda):
    with pytest.raises(InputError, match=f"Cannot load the kernel {HUB_FLASH}"):
        load_for_cuda(HUB_FLASH)
