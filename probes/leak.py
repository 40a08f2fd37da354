"""Which ways of packing keep examples apart on this model, and how much leaks where they do not?"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import cli
from .errors import InputError
from .layout.mode_names import ALL_MODES, MODES, TREE, WITH_A_4D_MASK
from .results import Record, Report

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer

    from .dataset.source import Source

_FLASH = "flash_attention_2"
#: Under sdpa the model builds a mask of every token by every token. Past this many, that is a gigabyte a layer.
_LONGEST_UNDER_SDPA = 16_384
_LESS_MEMORY = {
    "eager": "Lower --length, or use --attn sdpa, which needs far less.",
    "sdpa": f"Lower --length, or use --attn {_FLASH} and a --mode that has no 4D mask.",
}


@dataclass
class _Rows:
    """The examples of the flat modes, and those of the tree."""

    flat: list[list[int]] | None = None
    tree: list[list[int]] | None = None


def main(argv: Sequence[str] | None = None, prefix: str = cli.AS_MODULE) -> int:
    parser = cli.new_parser("leak", __doc__, prefix)
    cli.add_model(parser)
    modes = "; ".join(f"{name} ({meaning})" for name, meaning in ALL_MODES.items())
    mode_help = f"a way of packing to check; may be repeated (default: all but tree). What the model gets: {modes}"
    parser.add_argument("--mode", action="append", type=cli.mode_name, help=mode_help)
    examples_help = "how many examples to pack into the row (not for --mode tree)"
    parser.add_argument("--examples", type=cli.at_least(2), metavar="N", help=examples_help)
    parser.add_argument("--length", type=cli.token_count(4), metavar="TOKENS", help="the row's length, as 8192 or 8k")
    tiny_help = "check a small random copy of the architecture, with no weights to fetch; MODEL may be a type, as llama"
    parser.add_argument("--tiny", action="store_true", help=tiny_help)
    parser.add_argument("--text-only", action="store_true", help="give an image-text model no images")
    cli.add_effort(parser)
    parser.add_argument("--no-figures", action="store_true", help="draw no maps of attention and influence")
    parser.add_argument("--seed", type=cli.at_least(0), default=0, help="for the random examples and weights")
    cli.add_data(parser, required=False)
    return cli.run(parser, _work, argv)


def _work(args: argparse.Namespace) -> tuple[Record, int]:
    cli.begin(f"loading {args.model}")
    cli.quiet_libraries()
    from .studies.survey import survey

    data = cli.data_source(args) if args.data else None
    modes = list(dict.fromkeys(args.mode or MODES))
    model, tokenizer, rows = _prepare(args, data, modes)
    width = max(map(len, modes))
    report = survey(
        model,
        tokenizer,
        examples=rows.flat,
        tree_examples=rows.tree,
        modes=modes,
        quick=args.quick,
        strict=args.strict,
        explain=not args.no_figures,
        seed=args.seed,
        images=_with_images(args),
        on_verdict=lambda mode, verdict: cli.progress(f"{mode:<{width}}  {verdict}"),
    )
    report.environment |= {"model": args.model, "data": args.data}
    if data is not None:
        report.environment["read"] = [data.account.record()]
    status = report.status if args.mode else _status_of_best_mode(report)
    return report.to_dict(), status


def _with_images(args: argparse.Namespace) -> bool:
    return not args.text_only and not args.data and args.mode != [TREE]


def _status_of_best_mode(report: Report) -> int:
    """Return 0 if any mode passes. A whole survey has modes that are bound to leak."""
    if any(report.results):
        return 0
    if any("not-covered" in result.codes for result in report):
        return 3
    return report.status


def _prepare(
    args: argparse.Namespace, data: "Source | None", modes: list[str]
) -> "tuple[nn.Module, Tokenizer | None, _Rows]":
    """Return the model, the tokenizer and the examples. Bad input is refused before the weights are fetched."""
    from .layout.tree import tree_of
    from .models import loading, model_files
    from .models.twins import tiny
    from .runtime import memory
    from .studies.survey import choose_examples, choose_tree

    trust = {"trust_remote_code": args.trust_remote_code}
    device = loading.choose_device(args.device)
    config = model_files.load_config(args.model, allow_type=args.tiny, **trust)
    dtype = loading.choose_dtype(args.dtype, config, device)
    model = None
    tokenizer = None
    needs_tokenizer = not args.tiny or (args.data and not model_files.is_model_type(args.model))
    if needs_tokenizer:
        tokenizer = model_files.load_tokenizer(args.model, **trust)
    if args.tiny:
        options = {"attn": args.attn, "dtype": dtype, "seed": args.seed, "keep_vocabulary": bool(args.data)}
        make_twin = tiny.twin_with_any_images if _with_images(args) else tiny.tiny_twin
        model = make_twin(args.model, device=device, context=args.length, **options, **trust)
        config = model.config
        is_too_long = device.type == "cpu" and (args.length or 0) > _LONGEST_UNDER_SDPA
        if is_too_long and args.attn is None and set(modes).isdisjoint(WITH_A_4D_MASK):
            _switch_to_flash(model, args.length)
    choice = {"data": data, "length": args.length, "seed": args.seed}
    rows = _Rows()
    tokens = 0
    if TREE in modes:
        rows.tree = choose_tree(config, tokenizer, **choice)
        tokens = len(tree_of(rows.tree)[0])
    if modes != [TREE]:
        rows.flat = choose_examples(config, tokenizer, examples=args.examples, **choice)
        tokens = max(tokens, sum(map(len, rows.flat)))

    backend = model.config._attn_implementation if model else args.attn
    needed = memory.activation_bytes(config, tokens, backend, dtype)
    if not set(modes).isdisjoint(WITH_A_4D_MASK):
        needed += tokens**2 * (dtype.itemsize + 2)
    advice = _LESS_MEMORY.get(backend or "sdpa", "Lower --length, or name a --mode that has no 4D mask.")
    memory.refuse_if_too_large(needed, device, f"Probing {tokens:,} tokens under {backend or 'sdpa'}", advice)
    if needed > 2 * memory.GIB:
        cli.progress(f"{tokens:,} tokens will take about {needed / memory.GIB:.1f} GiB. For less: {advice}")
    if model is None:
        load_options = {"attn": args.attn, "dtype": args.dtype, "device": args.device, "images": _with_images(args)}
        model, tokenizer = loading.load(args.model, **load_options, **trust)
    return model, tokenizer, rows


def _switch_to_flash(twin: "PreTrainedModel", length: int) -> None:
    """Give a twin flash attention if it supports that, and say so now and in each result."""
    from .models.loading import check_backend
    from .runtime.kernels import set_backend

    own = twin.config._attn_implementation
    try:
        check_backend(twin, _FLASH)
    except InputError:
        return
    set_backend(twin, _FLASH)
    used = f"{_FLASH}, since {own} takes minutes for {length:,} tokens on a CPU (--attn {own} probes that)"
    twin.probes_stand_ins.append(used)
    cli.progress(f"using {used}")


if __name__ == "__main__":
    sys.exit(main())
