"""Blanking the credentials in a command line, by their names and by their shape. What is in doubt is blanked.

--lr 2e-5 --hub-token abc wandb.key=abc s3://me:abc@host/data
--lr 2e-5 --hub-token REDACTED wandb.key=REDACTED s3://REDACTED@host/data
"""

import os
import re
from collections.abc import Sequence

BLANK = "REDACTED"

# These are searched for in a name that is written in lower case, with its parts joined by underscores.
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|passcode|pwd|credential|bearer|cookie|authoriz|authentic|signature|webhook|connection_str"
    r"|(token|key|auth)s?\d*(_|$)|(^|_)(pass|pw|pat|pin|otp|sig|sas|jwt|dsn|creds?|login|session|headers?)(_|$)"
)
#: In training, most tokens are text and most keys are columns.
_HARMLESS_PART = re.compile(
    r"(^|_)((eos|bos|eod|eot|pad|unk|sep|cls|mask|special|stop|image|max|min|new|num|per|total|average)_tokens?"
    r"|(input|output|prompt|response|completion|text|label|chosen|rejected|messages?|question|answer|image)_keys?"
    r"|tokens?_(budget|per|len|length|level|ids?_column))(?=_|$)"
)
_NAMES_A_FILE = re.compile(r"(file|path|dir)$")
_NAMES_A_COMMIT = re.compile(r"(revision|commit)$")
#: A plural, or a name for a user and a password together.
_TAKES_SEVERAL = re.compile(r"([^s]s|auth|login)$")
#: These often stand for a password, a key, a token or a header.
_SHORT_FLAGS = ("-p", "-P", "-k", "-K", "-t", "-T", "-H")

_ASSIGNMENT = re.compile(r"([-+~]*[\w.-]+)=(.*)", re.S)
_NAME = re.compile(r"-{0,2}[A-Za-z_][\w.-]*")
_FLAG = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]", re.S)
#: A name inside a value that is JSON, a list of settings, a header or a shell line.
_INNER_NAME = re.compile(r"""(?<![\w.-])(?:([\w.-]+)\\?["']?\s*[=:]|(--[\w.-]+)\s)""")
_KNOWN_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{12}|api_org_|sk-[\w-]{8}|[sr]k_(live|test)_|gh[opsur]_\w{8}|github_pat_|glpat-"
    r"|xox[a-z]-|wandb_v\d|A[KS]IA[A-Z0-9]{12}|AIza[\w-]{8}|ya29\.|eyJ[\w-]{8}|(?i:bearer|basic) \S)|-----BEGIN"
    r"|[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-|[A-Za-z0-9]{32}|(?=[A-Za-z]*\d)[A-Za-z0-9]{20}"
)
#: Random text changes between digits and letters, or to a capital, at four places in ten. Names do so far less.
_CHANGE_OF_KIND = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])")
_RANDOM_FROM = 0.3


def without_credentials(words: Sequence[str]) -> list[str]:
    """Return the words of a command line, with `BLANK` for each value that is, or looks like, a credential."""
    kept = []
    name = ""  # That of the setting which the next word may be the value of.
    for word in words:
        assignment = _ASSIGNMENT.fullmatch(word)
        is_flag = bool(_FLAG.fullmatch(word))
        if not is_flag and _is_secret_setting(name, word):
            kept.append(BLANK)
            if not _TAKES_SEVERAL.search(_in_parts(name)):
                name = ""
        elif assignment and not _looks_random(assignment[1]):
            kept.append(f"{assignment[1]}={_value(assignment[1], assignment[2])}")
            name = ""
        else:
            kept.append(word if is_flag else _value(name, word))
            is_name = _NAME.fullmatch(word) and not os.path.exists(word)
            name = word if is_name else ""
    return kept


def _value(name: str, value: str) -> str:
    if _is_secret_setting(name, value):
        return BLANK
    is_commit = _NAMES_A_COMMIT.search(_in_parts(name)) and re.fullmatch(r"[0-9a-f]{7,40}", value)
    if is_commit or os.path.exists(value):
        return value
    value = _without_url_credentials(value)
    inner_names = [setting or flag for setting, flag in _INNER_NAME.findall(value)]
    if any(map(_is_secret_name, inner_names)) or _looks_random(value):
        return BLANK
    return value


def _is_secret_setting(name: str, value: str) -> bool:
    if value.lower() in ("", "true", "false", "none", "null"):
        return False
    if name in _SHORT_FLAGS:
        return not (os.path.isfile(value) or re.fullmatch(r"[\d.]{1,3}", value))
    if _NAMES_A_FILE.search(_in_parts(name)) and os.path.exists(value):
        return False
    return _is_secret_name(name)


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(_HARMLESS_PART.sub("_", _in_parts(name))))


def _in_parts(name: str) -> str:
    """Write --hubToken, HUB_TOKEN and hub.token alike, as hub_token."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


def _without_url_credentials(value: str) -> str:
    """Blank a URL's user and password, and its query, where a signed link has its signature."""
    if "://" not in value:
        return re.sub(r"^[^\s/:@]+:.+@", f"{BLANK}@", value)
    value = re.sub(r"://.+@", f"://{BLANK}@", value)
    return re.sub(r"(://[^\s?#]*[?#])\S+", rf"\1{BLANK}", value)


def _looks_random(value: str) -> bool:
    if _KNOWN_SHAPE.search(value):
        return True
    runs = re.findall(r"[\w+/-]{16,}", value)
    return any(len(_CHANGE_OF_KIND.findall(run)) >= _RANDOM_FROM * len(run) for run in runs)
