"""The flags that several commands have."""

import argparse

from .values import backend_name, dtype_name

#: For each flag `--NAME-column`, what that column holds.
COLUMNS = {
    "text": "text",
    "prompt": "prompt",
    "completion": "completion",
    "messages": "messages",
    "ids": "token ids",
    "chosen": "preferred answer",
    "rejected": "other answer",
}


def add_model(parser: argparse.ArgumentParser, *, weights: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's name on the Hugging Face Hub, or its folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    if weights:
        attn_help = "attn_implementation: sdpa, eager, flash, flex, or a kernel on the Hub (default: the model's own)"
        parser.add_argument("--attn", type=backend_name, help=attn_help)
        dtype_help = "fp32, bf16, fp16 or fp64 (default: fp32 on a CPU, the checkpoint's own on a GPU)"
        parser.add_argument("--dtype", type=dtype_name, help=dtype_help)
        parser.add_argument("--device", help="cpu, cuda, cuda:1, or auto to spread and offload (default: a GPU if any)")


def add_effort(parser: argparse.ArgumentParser, *, if_strict: str = "exit with 3") -> None:
    parser.add_argument("--quick", action="store_true", help="only test whether neighbouring examples leak")
    strict_help = f"{if_strict} if any part of the training step could not be checked"
    parser.add_argument("--strict", action="store_true", help=strict_help)


def add_data(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        required=required,
        metavar="FILE",
        help="JSONL, JSON, CSV, TSV, text, Parquet or Arrow; a folder or a quoted pattern of them; or a Hub name",
    )
    group.add_argument("--split", help="the split of the dataset (default: train)")
    group.add_argument("--dataset-config", metavar="NAME", help="the config of a Hub dataset")
    for name, content in COLUMNS.items():
        group.add_argument(f"--{name}-column", metavar="NAME", help=f"the column that holds the {content}")
    group.add_argument("--skip-bad-rows", action="store_true", help="skip and count the rows that cannot be used")


def add_loss(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what is trained on, as in TRL's SFTConfig")
    group.add_argument("--assistant-only-loss", action="store_true", help="only the assistant's turns of a chat")
    group.add_argument(
        "--completion-only-loss",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="only the answer, where a row has a prompt (the default)",
    )


def add_training_command(parser: argparse.ArgumentParser) -> None:
    source_help = "your training examples before packing, from which the true boundaries are found"
    parser.add_argument("--source", metavar="FILE", help=source_help)
    parser.add_argument("--eval-source", metavar="FILE", help="your evaluation examples before packing")
    parser.add_argument("--split", help="the split of --source (default: train)")
    eval_split_help = "the split of --eval-source (default: validation, or test)"
    parser.add_argument("--eval-split", metavar="SPLIT", help=eval_split_help)
    parser.add_argument("--dataset-config", metavar="NAME", help="the config, if --source is a Hub dataset")
    tokenizer_help = "tokenizes --source for a script with no Trainer (default: the last tokenizer that it loads)"
    parser.add_argument("--tokenizer", metavar="NAME", help=tokenizer_help)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="your command: train.py ..., torchrun ..., llamafactory-cli train ..., swift sft ... or axolotl train ... "
        "All that follows it is passed on to it, so the flags below go first",
    )
