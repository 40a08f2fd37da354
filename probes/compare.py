"""Name what changed between two records. Fails if a verdict got worse, or a new error appeared."""

import sys
from collections.abc import Sequence

from . import cli
from .errors import InputError, quote
from .report.comparison import compare_records
from .report.text import printable
from .results import read_record

_ENDINGS = {0: "Nothing got worse.", 1: "A result got worse.", 3: "A result no longer has an answer."}


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.new_parser("compare", __doc__, writes=False)
    parser.add_argument("old", metavar="OLD.json")
    parser.add_argument("new", metavar="NEW.json")
    args = parser.parse_args(argv)

    def work() -> int:
        old = read_record(args.old)
        new = read_record(args.new)
        try:
            lines, status = compare_records(old, new)
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{args.old} or {args.new} is damaged, and cannot be compared. {quote(error)}") from error
        for line in lines:
            print(printable(line))
        print(_ENDINGS[status] if lines else "Nothing changed.")
        return status

    return cli.guarded(work)


if __name__ == "__main__":
    sys.exit(main())
