"""What does packing gain on this data, and what does it cut? Needs only the tokenizer and the config."""

import argparse
import sys
from collections.abc import Sequence

from . import cli
from .errors import InputError, require
from .results import new_record


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.new_parser("data", __doc__)
    cli.add_model(parser, weights=False)
    parser.add_argument("--length", type=cli.at_least(2), required=True, metavar="T", help="tokens in a row")
    parser.add_argument(
        "--batch-size", type=cli.at_least(1), default=8, metavar="N", help="of the unpacked run (default: 8)"
    )
    cli.add_data(parser, required=True)
    return cli.run(parser, _work, argv)


def _work(args: argparse.Namespace) -> tuple[cli.Record, int]:
    from .packing import worth

    if args.length > worth.MAX_LENGTH:
        raise InputError(f"--length {args.length:,} is past the limit of {worth.MAX_LENGTH:,}.")
    cli.progress(f"reading {args.data}")
    cli.quiet_libraries()
    require("trl", "trl")
    from .models import anatomy, loading

    config = loading.load_config(args.model, trust_remote_code=args.trust_remote_code, allow_type=False)
    tokenizer = loading.load_tokenizer(args.model, trust_remote_code=args.trust_remote_code)
    lengths = worth.read_lengths(cli.data_source(args), tokenizer, cli.progress)
    context = anatomy.context_length(config)
    body = worth.audit_lengths(
        lengths, args.length, context=context, batch_size=args.batch_size, progress=cli.progress
    )
    record = new_record("data", loading.environment(data=args.data, context=context), **body)
    record["environment"]["model"] = args.model
    return record, int(any(finding["severity"] == "error" for finding in body["findings"]))


if __name__ == "__main__":
    sys.exit(main())
