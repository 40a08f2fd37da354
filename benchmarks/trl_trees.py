"""TRL's tree attention on tiny twins, against each rollout alone: python -m benchmarks.trl_trees [MODEL_TYPE...]"""

import copy
import sys
import warnings

import torch
import transformers
from trl.trainer.async_grpo_trainer import TreeRow, unpad_tree

import probes
from fixtures.builders.tree_trainers import async_grpo_trainer, rollouts
from fixtures.oracles.rollouts import plain_tree_kernel
from probes.training.hf.given_rollouts import new_sample

FAMILIES = """
    llama smollm3 qwen2 qwen3 qwen3_moe deepseek_v3 glm4_moe mixtral phi3 olmo2 granite falcon gpt2 gpt_neox mistral
    gpt_oss olmo3 gemma2 gemma3_text gemma4_text llama4_text qwen3_5_text qwen3_next lfm2 jamba granitemoehybrid
    nemotron_h mamba2 bloom doge recurrent_gemma
"""
#: A gap under this share of the logits' size is rounding.
ROUNDING = 1e-4


@torch.no_grad()
def gap_to_alone(model, ordinary):
    """Return the largest relative gap between the logits along a path of TRL's row, and those of that rollout alone."""
    row = TreeRow()
    for rollout in rollouts():
        row.add(new_sample(rollout["input_ids"], rollout["completion_mask"], 1.0, 0))
    batch = {name: value[None] for name, value in row.pack().items()}
    ids = batch["input_ids"]
    with plain_tree_kernel():
        logits = model.eval()(ids, position_ids=batch["position_ids"], use_cache=False, **unpad_tree(batch)).logits[0]
    gaps = []
    for path in batch["tree_kv_index"][0].tensor_split(batch["tree_cu_chains_k"][0, 1:-1].tolist()):
        alone = ordinary.eval()(ids[:, path], use_cache=False).logits[0]
        gaps.append(float((logits[path] - alone).norm() / alone.norm()))
    return max(gaps)


def table_row(model_type):
    model = probes.tiny_twin(model_type, attn="eager")
    ordinary = copy.deepcopy(model)
    try:
        trainer = async_grpo_trainer(model)
    except ValueError as error:
        return f"refuses: {str(error)[:70]} | | "
    except ImportError as error:
        return f"needs {error.name} | | "
    result = probes.check_trainer(trainer, source=rollouts())["train"]
    ours = f"{result.verdict} ({', '.join(item.code for item in result.findings if item.severity != 'info')})"
    try:
        gap = gap_to_alone(trainer.model, ordinary)
    except Exception as error:
        return f"accepts, and then raises {type(error).__name__}: {str(error)[:70]} | | {ours}"
    return f"accepts | {gap:.0e}, {'right' if gap < ROUNDING else 'wrong'} | {ours}"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Model type | The trainer | Gap to each rollout alone | check_trainer |\n|---|---|---|---|")
    for model_type in sys.argv[1:] or FAMILIES.split():
        print(f"| {model_type} | {table_row(model_type)} |", flush=True)


if __name__ == "__main__":
    main()
