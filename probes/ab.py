"""Fine-tune unpacked, isolated and naively packed from the same weights, and compare on held-out data."""

import argparse
import sys
from collections.abc import Sequence

from . import cli
from .errors import InputError
from .results import Record


def main(argv: Sequence[str] | None = None, prefix: str = cli.AS_MODULE) -> int:
    parser = cli.new_parser("ab", __doc__, prefix)
    cli.add_model(parser)
    for flag, number, default, meaning in (
        ("--steps", cli.at_least(1), 15, "updates in each training run"),
        ("--seeds", cli.at_least(1), 1, "how often to repeat each run, with the data in another order"),
        ("--batch-size", cli.at_least(2), 8, "examples per step"),
        ("--held-out", cli.at_least(2), 40, "examples to score, at most a third of the data"),
        ("--example-length", cli.token_count(2), 256, "the tokens at which an example is cut off"),
        ("--length", cli.token_count(4), 2048, "tokens in a packed row, at most the model's context"),
    ):
        parser.add_argument(
            flag,
            type=number,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    parser.add_argument(
        "--lora",
        type=cli.at_least(1),
        nargs="?",
        const=8,
        default=0,
        metavar="RANK",
        help="train LoRA adapters",
    )
    parser.add_argument("--learning-rate", type=float, metavar="LR", help="default: 2e-5, or 2e-4 with --lora")
    parser.add_argument("--config", metavar="YAML", help="also train with this TRL config's packing")
    parser.add_argument("--repair", action="store_true", help="also train packed, repaired by probes.isolate")
    parser.add_argument(
        "--order",
        choices=("shuffled", "data", "groups"),
        default="shuffled",
        help="which examples are packed together: random ones (the default), neighbours in the data, or each group",
    )
    parser.add_argument(
        "--group-column",
        metavar="NAME",
        help="examples with one value here are a group, and are held out as one (default: those with one prompt)",
    )
    cli.add_data(parser, required=True)
    cli.add_loss(parser)
    return cli.run(parser, _work, argv)


def _work(args: argparse.Namespace) -> tuple[Record, int]:
    rate = args.learning_rate
    if rate is None:
        rate = 2e-4 if args.lora else 2e-5
    if not 0 < rate < 1:
        raise InputError(f"--learning-rate must be between 0 and 1, not {rate}.")
    if args.device == "auto":
        raise InputError("The A/B trains on one device. Name it with --device.")
    cli.begin(f"loading {args.model}")
    cli.quiet_libraries()
    from .models.loading import load
    from .studies.ab.experiment import run_ab

    source = cli.data_source(args)
    source.first_row()  # A missing file is refused before the weights are fetched.
    model, tokenizer = load(
        args.model, attn=args.attn, dtype=args.dtype, device=args.device, trust_remote_code=args.trust_remote_code
    )
    names = ("seeds", "config", "steps", "batch_size", "length", "example_length", "held_out", "lora", "repair")
    options = {name: getattr(args, name) for name in (*names, "order", "group_column")}
    folder = args.out / "arms"
    try:
        record = run_ab(model, tokenizer, source, learning_rate=rate, folder=folder, progress=cli.progress, **options)
    except KeyboardInterrupt:
        cli.progress(f"the runs that are finished are kept in {folder}; the same command goes on from there")
        raise
    return record, 0


if __name__ == "__main__":
    sys.exit(main())
