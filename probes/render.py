"""Draw the page, the figures and the summary again from a saved record. It needs no model."""

import sys
from collections.abc import Sequence
from pathlib import Path

from . import cli
from .errors import InputError, quote
from .results import read_record


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.new_parser("render", __doc__, writes=False)
    parser.add_argument("record", type=Path, metavar="report.json")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: beside the record")
    args = parser.parse_args(argv)

    def work() -> int:
        record = read_record(args.record)
        from .report.files import write_report
        from .report.terminal import show

        record_folder = args.record if args.record.is_dir() else args.record.parent
        folder = args.out or record_folder
        try:
            write_report(record, folder, with_json=False)
        except InputError:
            raise
        except Exception as error:  # A damaged record can fail anywhere in matplotlib or a template.
            raise InputError(f"{args.record} is damaged, and cannot be drawn. {quote(error)}") from error
        show(record, folder)
        return 0

    return cli.guarded(work)


if __name__ == "__main__":
    sys.exit(main())
