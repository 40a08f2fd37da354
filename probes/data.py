"""What does packing gain on this data, and what does it cut? Needs only the tokenizer and the config."""

import argparse
import sys
from collections.abc import Sequence

from . import cli
from .results import Record


def main(argv: Sequence[str] | None = None, prefix: str = cli.AS_MODULE) -> int:
    parser = cli.new_parser("data", __doc__, prefix)
    cli.add_model(parser, weights=False)
    length_help = "the length of a packed row, as 2048 or 2k"
    parser.add_argument("--length", type=cli.token_count(2), required=True, metavar="TOKENS", help=length_help)
    parser.add_argument(
        "--batch-size", type=cli.at_least(1), default=8, metavar="N", help="examples per unpacked batch (default: 8)"
    )
    cli.add_data(parser, required=True)
    cli.add_loss(parser)
    return cli.run(parser, _work, argv)


def _work(args: argparse.Namespace) -> tuple[Record, int]:
    cli.begin(f"opening {args.data}")
    cli.quiet_libraries()
    from .studies.data_audit import audit_data

    options = {"batch_size": args.batch_size, "trust_remote_code": args.trust_remote_code}
    record = audit_data(args.model, cli.data_source(args), args.length, progress=cli.progress, **options)
    has_error = any(finding["severity"] == "error" for finding in record["findings"])
    return record, 1 if has_error else 0


if __name__ == "__main__":
    sys.exit(main())
