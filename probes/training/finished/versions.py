"""Which versions a run used, and whether they are the installed ones."""

import re
from collections.abc import Iterator, Mapping
from importlib import metadata

from ...codes import finding
from ...measures import Coverage, stand_in
from ...results import Finding
from .folder import FinishedRun

#: A line under "Framework versions" in the cards of TRL, transformers and PEFT.
_CARD_LINE = re.compile(r"^- (TRL|Transformers|Pytorch|PEFT|Datasets|Tokenizers):? (\S+)\s*$", re.MULTILINE)
#: What may go into a command to paste. A build's suffix, such as +cu128, is left off.
VERSION = re.compile(r"(\d[\w.]*)(\+[\w.]+)?")
#: These are pinned beside the ones that decide, since old releases do not run with their newest.
_COMPANIONS = ("accelerate", "datasets", "tokenizers")


def run_versions(run: FinishedRun, stated: Mapping[str, str]) -> dict[str, list[str]]:
    """Return every version that the folder or the user gives for each package, the surest first."""
    pairs = [("transformers", run.config.get("transformers_version")), ("peft", run.adapter.get("peft_version"))]
    pairs += [(name.lower().replace("pytorch", "torch"), version) for name, version in _CARD_LINE.findall(run.cards)]
    if run.guard is not None:
        pairs += run.guard.environment.get("versions", {}).items()
    pairs += stated.items()
    versions: dict[str, list[str]] = {}
    for package, version in pairs:
        match = VERSION.fullmatch(str(version))
        if match and match[1] not in versions.setdefault(package, []):
            versions[package].append(match[1])
    return versions


def installed(package: str) -> str | None:
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def version_doubts(versions: Mapping[str, list[str]], needed: list[str]) -> Iterator[Finding]:
    """Yield a finding unless each `needed` package is known to be the installed one, and torch is not known not to."""
    others = [name for name in (*needed, "torch") if name in versions and versions[name] != [installed(name)]]
    if others:
        theirs = ", ".join(f"{name} {' or '.join(versions[name])}" for name in others)
        ours = ", ".join(f"{name} {installed(name) or 'absent'}" for name in others)
        message = (
            f"The run used {theirs}. What is found here holds for the installed versions ({ours}), and the run "
            "may have packed differently."
        )
        yield finding("other-versions", message, fix=_how_to_install(versions, needed))
    unknown = [name for name in needed if name not in versions]
    if unknown:
        message = (
            f"The folder does not say which version of {' or '.join(unknown)} the run used. What is found here "
            "holds for the installed versions, and packing differs between versions."
        )
        flags = " ".join(f"--ran-with {name}=={installed(name) or 'VERSION'}" for name in unknown)
        fix = f"If the run used what is installed, pass {flags}. If not, pass its version that way."
        yield finding("versions-unknown", message, fix=fix)


def version_stand_ins(versions: Mapping[str, list[str]]) -> Iterator[Coverage]:
    """Name the versions that take no pass away, and are not known to be the run's."""
    if "torch" not in versions:
        yield stand_in("the version of torch", "the installed torch, since the folder names no version")
    for name in _COMPANIONS:
        if name in versions and versions[name] != [installed(name)]:
            yield stand_in(f"the version of {name}", f"{name} {installed(name)}, not the run's {versions[name][0]}")


def _how_to_install(versions: Mapping[str, list[str]], needed: list[str]) -> str:
    pins = [f"{name}=={versions[name][0]}" for name in (*needed, "torch", *_COMPANIONS) if name in versions]
    advice = f"Check again in an environment that has probes and: pip install {' '.join(pins)}"
    if any(".dev" in pin for pin in pins):
        advice += " (a .dev version is not on PyPI, so install the commit that the run used)"
    if any(len(versions.get(name, [])) > 1 for name in (*needed, "torch")):
        advice += " (where two versions are named, the folder may hold an earlier run's README.md or probes/)"
    return advice
