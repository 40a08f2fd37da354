"""Keeping credentials out of the command line that a record quotes."""

import re
from collections.abc import Sequence

_FLAG = re.compile(r"(^|[-_.])(token|secret|password|passwd|api[-_]?key|key|auth|credentials?)$", re.IGNORECASE)
_VALUE = re.compile(r"\bhf_\w{8,}|(?<=://)[^/@\s]+(?=@)")


def without_secrets(argv: Sequence[str]) -> list[str]:
    safe, hide_next = [], False
    for word in argv:
        flag, equals, _ = word.partition("=")
        secret = bool(_FLAG.search(flag))
        if hide_next and not word.startswith("--"):
            word = "REDACTED"
        elif secret and equals:
            word = f"{flag}=REDACTED"
        hide_next = secret and not equals and word.startswith("-")
        safe.append(_VALUE.sub("REDACTED", word))
    return safe
