"""Run your training script or config up to its first step, check that step for leaks, and stop before any update.

Or give the OUTPUT_DIR of a finished run, to check the settings that it saved.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from . import cli
from .cli.parser import CommandParser
from .errors import InputError
from .progress import Agenda
from .report.quoting import without_text
from .results import Record, Report
from .training.finished.folder import ARGUMENTS, read_run
from .training.finished.trainer_kind import FLATTENING
from .training.finished.versions import VERSION
from .training.launch.commands import command_line, config_command, search_path
from .training.launch.config import LaunchConfig
from .training.launch.programs import refusal

_OF_A_FINISHED_RUN = ("base_model", "attn", "collator", "ran_with", "trust_remote_code")
#: Our flags that are most often typed after the script, where they are passed on to it.
_OFTEN_MISPLACED = ("--tiny", "--quick", "--strict", "--json", "--source", "--out", "--no-figures")
_PINNED = ("trl", "transformers", "peft", "torch")
#: Takes what to report if the command is interrupted.
_Keep = Callable[[Report], None]


def main(argv: Sequence[str] | None = None, prefix: str = cli.AS_MODULE) -> int:
    parser = cli.new_parser("trainer", __doc__, prefix)
    parser.add_argument("--config", metavar="YAML", help="a config for TRL, LLaMA-Factory, ms-swift or Axolotl")
    parser.add_argument("--tiny", action="store_true", help="use a small random copy of the model's architecture")
    cli.add_effort(parser)
    parser.add_argument("--audit-all", action="store_true", help="read every batch of an epoch, however long it takes")
    parser.add_argument("--no-figures", action="store_true", help="draw no maps of attention and influence")
    parser.add_argument("--quote", action="store_true", help="show the examples' text in the report")
    cli.add_training_command(parser)
    group = parser.add_argument_group("for a finished run, whose OUTPUT_DIR is given in place of SCRIPT")
    group.add_argument("--base-model", metavar="MODEL", help="the model that it started from, to look for harm done")
    group.add_argument("--attn", type=cli.backend_name, help="its attn_implementation (default: try the usual ones)")
    group.add_argument("--collator", choices=[FLATTENING], help="the collator that its script passed")
    group.add_argument(
        "--ran-with",
        type=_pin,
        action="append",
        metavar="NAME==VERSION",
        help="a library's version that the folder does not record; may be repeated",
    )
    group.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    return cli.run(parser, _work, argv, _read)


def _pin(text: str) -> tuple[str, str]:
    package, _, version = text.partition("==")
    if package.lower() not in _PINNED or not VERSION.fullmatch(version):
        raise argparse.ArgumentTypeError(f"give one of {', '.join(_PINNED)} and its version, as in trl==0.24.0")
    return package.lower(), version


def _is_finished_run(words: Sequence[str]) -> bool:
    """Return whether the command names a run's folder. A checkout named `swift` does not hide that program."""
    if not words:
        return False
    path = Path(words[0])
    if os.path.isdir(path):
        return len(words) == 1 or not shutil.which(words[0], path=search_path())
    return path.name == ARGUMENTS and os.path.isfile(path)


def _read(parser: CommandParser, argv: list[str]) -> argparse.Namespace:
    """Parse the words. Flags that follow a run's folder are ours; after a script, they are the script's."""
    args = parser.read(argv)
    words = args.script
    if not _is_finished_run(words):
        if words and args.module is None and cli.training_command(args):
            command_line(cli.training_command(args))  # What cannot be run has no flags, so a --json after it is ours.
        return args
    folder, *flags = words
    args = parser.read([*argv[: -len(words)], *flags, folder])
    if args.script != [folder]:
        parser.error(f"{folder} is taken as a finished run, so only flags may follow it")
    return args


def _work(args: argparse.Namespace) -> tuple[Record, int]:
    words = cli.training_command(args)
    if bool(args.config) == bool(words):
        raise InputError(
            "Give one thing to check: a training script with its arguments, --config sft.yaml, or a run's output_dir."
        )
    options = {"quick": args.quick, "strict": args.strict, "explain": not args.no_figures}
    if args.audit_all:
        options["audit_all"] = True
    with Agenda({}) as agenda:

        def keep(report: Report) -> None:
            agenda.keep(lambda: _record(replace(report, environment=report.environment | {"interrupted": True}), args))

        agenda.keep(lambda: None)  # Only what has been through `_record` may be written.
        if _is_finished_run(words):
            report = _check_finished_run(args, Path(words[0]), options, keep)
        else:
            report = _check_command(args, words, options, keep)
    return _record(report, args), report.status


def _record(report: Report, args: argparse.Namespace) -> Record:
    if args.no_figures:
        for result in report:
            result.evidence.clear()
    if not args.quote:
        report = without_text(report)
    return report.to_dict()


def _check_command(args: argparse.Namespace, words: list[str], options: dict[str, bool], keep: _Keep) -> Report:
    from .training.launch.launcher import dry_run

    argv = config_command(args.config) if args.config else command_line(words)
    for name in _OF_A_FINISHED_RUN:
        if getattr(args, name):
            raise InputError(f"--{name.replace('_', '-')} is only for a finished run. Set that in your script.")
    reason = refusal(argv)
    if reason:
        raise InputError(reason)
    tokenizer = cli.source_tokenizer(args)
    config = LaunchConfig(tiny=args.tiny, options=options, sources=cli.source_files(args), tokenizer=tokenizer)
    name = args.config or words[1 if args.module else 0]
    misplaced = next((word for word in words if word in _OFTEN_MISPLACED), None)
    hint = f"{misplaced} was passed on to {name}. If it was meant for probes, put it before {name}."
    if misplaced:  # A script may ignore it, and then load all its weights.
        cli.progress(hint)
    cli.begin(f"running {name} up to its first step")
    try:
        return dry_run(argv, name, config, keep)
    except InputError as error:
        if not misplaced:
            raise
        raise InputError(f"{error} {hint}") from error


def _check_finished_run(args: argparse.Namespace, path: Path, options: dict[str, bool], keep: _Keep) -> Report:
    run = read_run(path)
    folder = path if path.is_dir() else path.parent
    if args.out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"The report would be written into {folder}, which is left as it is. Pass another --out.")
    cli.progress(f"read the {run.arguments.name} of {run.saved}")
    cli.quiet_libraries()
    from .dataset.source import Source
    from .dataset.trainer_rows import trainer_rows
    from .models.model_files import load_config
    from .studies.run_symptoms import add_symptoms
    from .training.finished.check import check_run
    from .training.finished.rebuild import RunFacts

    if args.base_model:  # A wrong name is refused before the work.
        load_config(args.base_model, trust_remote_code=args.trust_remote_code, allow_type=False)
    sources = {phase: Source(**arguments) for phase, arguments in cli.source_files(args).items()}
    facts = RunFacts(
        sources={phase: trainer_rows(source) for phase, source in sources.items()},
        versions=dict(args.ran_with or []),
        attn=args.attn,
        collator=args.collator,
        base_model=args.base_model,
        trust_remote_code=args.trust_remote_code,
    )
    report = check_run(run, facts, options, cli.progress)
    if sources:
        report.environment["read"] = [source.account.record() | {"phase": phase} for phase, source in sources.items()]
    if args.base_model:
        keep(report)
        add_symptoms(report["train"], run, facts, cli.begin)
    return report


if __name__ == "__main__":
    sys.exit(main())
