"""From the parsed flags to the user's training command and data."""

import argparse
import glob
import os
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from .flags import COLUMNS

if TYPE_CHECKING:
    from ..dataset.source import Source


def training_command(args: argparse.Namespace) -> list[str]:
    """Return the words of the user's own command, which follow our flags."""
    if args.module is not None:
        return ["-m", *args.module, *args.script]
    if args.script[:1] == ["--"]:
        return args.script[1:]
    return args.script


def source_files(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return the arguments of each phase's `Source`. Each is opened now, so that a wrong name costs no model."""
    from ..dataset.source import Source

    if args.split and not args.source:
        raise InputError("--split is the split of --source. Pass both, or neither.")
    if args.eval_split and not args.eval_source:
        raise InputError("--eval-split is the split of --eval-source. Pass both, or neither.")
    if args.dataset_config and not (args.source or args.eval_source):
        raise InputError("--dataset-config is the config of --source. Pass both, or neither.")
    sources = {}
    for phase, name, split in (("train", args.source, args.split), ("eval", args.eval_source, args.eval_split)):
        if not name:
            continue
        options = {"split": split, "config": args.dataset_config, "evaluation": phase == "eval"}
        Source(name, **options).first_row()
        if os.path.exists(name) or glob.glob(name, recursive=True):
            name = os.path.abspath(name)  # The script may change directory.
        sources[phase] = {"name": name, **options}
    return sources


def source_tokenizer(args: argparse.Namespace) -> str | None:
    """Return the name of the source's tokenizer, in a form that holds wherever the script moves to."""
    if args.tokenizer and not args.source:
        raise InputError("--tokenizer is the tokenizer of --source. Pass both, or neither.")
    return os.path.abspath(args.tokenizer) if args.tokenizer and os.path.exists(args.tokenizer) else args.tokenizer


def data_source(args: argparse.Namespace) -> "Source":
    """Return the `Source` that --data and its flags describe."""
    from ..dataset.source import Source

    names = [f"{name}_column" for name in COLUMNS]
    names += ["skip_bad_rows", "assistant_only_loss", "completion_only_loss"]
    options = {name: getattr(args, name) for name in names if name in args}
    return Source(args.data, args.split, config=args.dataset_config, **options)
