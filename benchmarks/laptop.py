"""The laptop recipe: both commands with --tiny, for an 8B model, flash attention, bfloat16 and 32,768 tokens.

The aim is a verdict in under a minute and 4 GB on two cores. Nothing is downloaded.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tokenizers
import transformers

VOCABULARY = 128_256
SCRIPT = """
import datasets, torch, transformers, trl

model = transformers.AutoModelForCausalLM.from_pretrained(
    "model", attn_implementation="flash_attention_2", dtype=torch.bfloat16
)
data = datasets.load_dataset("json", data_files="data.jsonl", split="train")
args = trl.SFTConfig(
    "output", packing=True, packing_strategy="{strategy}", max_length=32768, per_device_train_batch_size=1, bf16=True
)
trl.SFTTrainer(model, args, train_dataset=data).train()
"""
LEAK = ["probes.leak", "model", "--tiny", "--length", "32768", "--attn", "flash_attention_2", "--dtype", "bfloat16"]
JOBS = {
    "trainer": ["probes.trainer", "--json", "--tiny", "bfd.py"],
    "trainer-leaking": ["probes.trainer", "--json", "--tiny", "wrapped.py"],
    "leak": [*LEAK, "--json", "--mode", "position-ids"],
    "leak-leaking": [*LEAK, "--json", "--mode", "naive"],
}


def write_project(folder):
    """Write the config and the tokenizer of a Llama of 8B parameters, 600 texts, and the training scripts."""
    words = [*map(str, range(VOCABULARY - 3)), "<unk>", "<pad>", "<eos>"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
    tokenizer.save_pretrained(folder / "model")
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCABULARY,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    ).save_pretrained(folder / "model")
    draw = random.Random(0)
    lengths = [min(int(draw.lognormvariate(6, 0.8)) + 2, 4000) for _ in range(600)]
    texts = [" ".join(draw.choices(words[:-3], k=length)) for length in lengths]
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for strategy in ("bfd", "wrapped"):
        (folder / f"{strategy}.py").write_text(SCRIPT.format(strategy=strategy))


def run(words, folder):
    """Return the verdict, the seconds, and the most memory that the command's processes held together."""
    start = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = psutil.Popen([sys.executable, "-m", *words], cwd=folder, env=environment, stdout=subprocess.PIPE)
    peaks = [0]

    def watch():
        while command.poll() is None:
            with suppress(psutil.Error):
                peaks.append(sum(one.memory_info().rss for one in [command, *command.children(recursive=True)]))
            time.sleep(0.05)

    watcher = threading.Thread(target=watch)
    watcher.start()
    printed = command.stdout.read()
    watcher.join()
    verdict = json.loads(printed)["results"][0]["verdict"] if printed else "none"
    return verdict, time.perf_counter() - start, max(peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default all")
    names = parser.parse_args().jobs or JOBS
    print("| | Verdict | Seconds | GB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder))
        for name in names:
            verdict, seconds, peak = run(JOBS[name], folder)
            print(f"| {name} | {verdict} | {seconds:.0f} | {peak / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
