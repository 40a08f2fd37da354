"""A training step of three hybrids: padded, packed and leaking, and packed and repaired. Nothing is downloaded.

A step is one forward and backward pass with the loss, and no optimizer. The arms take turns, and each one's fastest
step counts. On a CPU, each arm's memory is measured in a fresh process.
"""

import argparse
import copy
import multiprocessing
import sys
import warnings

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import is_flash_attn_2_available

import probes
from probes.studies.ab.arms import on_device

from .gpu import print_header, print_row, step, timed, versions

#: GPT-2 tokens in the first 64 seed tasks of Self-Instruct (Wang et al., 2022), cut at 256.
LENGTHS = [103, 29, 124, 202, 85, 83, 125, 109, 30, 86, 62, 117, 59, 102, 80, 31, 47, 51, 191, 103, 136, 28, 57, 121]
LENGTHS += [211, 17, 115, 24, 256, 214, 33, 139, 124, 89, 108, 31, 89, 137, 23, 227, 145, 33, 78, 42, 39, 74, 146, 87]
LENGTHS += [19, 40, 101, 65, 256, 48, 28, 112, 134, 26, 19, 76, 45, 182, 256, 38]
ARMS = ("padded", "leaking", "repaired")
TARGET = 0.85


def settings(kind, on_gpu):
    """Three mixers to one attention layer. On a GPU the models have about a billion parameters."""
    width, layers = (2048, 16) if on_gpu else (512, 4)
    shared = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    shared |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
    shared |= {"vocab_size": 64000 if on_gpu else 8000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    own = {
        "lfm2": {"layer_types": ["conv", "conv", "conv", "full_attention"] * (layers // 4)},
        "qwen3_5_text": {"head_dim": 64, "linear_num_key_heads": width // 128, "linear_num_value_heads": width // 64}
        | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
        "bamba": {"attn_layer_indices": list(range(3, layers, 4)), "mamba_n_heads": width // 32, "mamba_d_head": 64}
        | {"mamba_d_state": 128},
    }
    return shared | own[kind]


def build(kind, device):
    on_gpu = device == "cuda"
    config = transformers.AutoConfig.for_model(kind, **settings(kind, on_gpu))
    attn = "flash_attention_2" if on_gpu and is_flash_attn_2_available() else "sdpa"
    torch.manual_seed(0)
    with torch.device(device):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attn, dtype=dtype).train()


def batch_of(arm, count, device):
    draw = torch.Generator().manual_seed(0)
    examples = [torch.randint(5, 8000, (length,), generator=draw) for length in LENGTHS[:count]]
    if arm == "padded":
        ids = pad_sequence(examples, batch_first=True)
        batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
        return on_device(batch | {"use_cache": False}, device)
    batch, _ = probes.pack([example.tolist() for example in examples], "position-ids")
    return on_device(batch | {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)}, device)


def peak_on_a_cpu(model, arm, count):
    return timed(lambda: step(model, batch_of(arm, count, "cpu")), torch.device("cpu"))[2]


def measure(kind, count, repeats, device):
    model = build(kind, device)
    repaired = copy.deepcopy(model)
    repair, finding, _ = timed(lambda: probes.isolate(repaired), model.device)
    models, runs = {"padded": model, "leaking": model, "repaired": repaired}, {arm: [] for arm in ARMS}
    for _ in range(repeats + 1):
        for arm in ARMS:
            batch = batch_of(arm, count, device)
            runs[arm].append(timed(lambda arm=arm, batch=batch: step(models[arm], batch), model.device)[1:])
    padded, leaking, mended = (min(seconds for seconds, _ in runs[arm][1:]) for arm in ARMS)
    peaks = [runs[arm][-1][1] for arm in ("padded", "repaired")]
    if device == "cpu":
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = [pool.apply(peak_on_a_cpu, (models[arm], arm, count)) for arm in ("padded", "repaired")]
    speeds = [f"{padded / leaking:.2f}", f"{padded / mended:.2f}", f"{leaking / mended:.0%}"]
    print_row(kind, repair.remedy, f"{finding:.0f}", *speeds, f"{peaks[1] / peaks[0]:.2f}")
    return leaking / mended >= TARGET and peaks[1] <= peaks[0]


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["lfm2", "qwen3_5_text", "bamba"])
    parser.add_argument("--examples", type=int, default=64 if device == "cuda" else 16)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    lengths = LENGTHS[: args.examples]
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {versions()}.")
    print(f"{len(lengths)} examples: {sum(lengths):,} tokens packed, and {len(lengths) * max(lengths):,} padded.")
    speeds = ["Leaking, × padded speed", "Repaired, × padded speed", "Repaired, of leaking speed"]
    print_header("Model", "Remedy", "Seconds to find it", *speeds, "Repaired, × padded memory")
    met = [measure(kind, args.examples, args.repeats, device) for kind in args.types]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
