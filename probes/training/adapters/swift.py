"""ms-swift. Its packed dataset is a list of places in an unpacked one, which is tokenized as it is read."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..packing_setup import DatasetKind, FoundSource, SettingAdvice, Setup
from .lookup import attributes_of, callers_variables

NAME = "ms-swift"
PACKAGE = "swift"
DISTRIBUTION = "ms-swift"
_MOST_RECORDED = 20_000


def recognises(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("model"), str) and ("dataset" in config or "cached_dataset" in config)


def command(config: str) -> list[str]:
    import yaml

    is_rlhf = "rlhf_type" in yaml.safe_load(Path(config).read_bytes())
    return ["swift", "rlhf" if is_rlhf else "sft", config]


def dry_run_hooks(output: Path, *, tiny: bool) -> dict[str, Callable[..., Any]]:
    def checked(original: Any, args: Any) -> None:
        args.output_dir = str(output)
        args.logging_dir = None
        args.report_to = ["none"]
        args.push_to_hub = False
        args.check_model = False
        original(args)

    return {"swift.arguments.sft_args:SftArguments.__post_init__": checked}


def setup(trainer: Any, *, training: bool) -> Setup:
    template = trainer.template
    asked = _asked_backend()
    settings = attributes_of(template, "packing", "padding_free", "max_length", "truncation_strategy")
    settings["attn_impl"] = asked
    how = "Set packing: false and padding_free: false" if template.packing else "Set padding_free: false"
    return Setup(
        bool(template.packing),
        settings,
        backend="flash_attention_2" if asked == "flash_attn" else asked,
        remedies=[SettingAdvice(how)] if template.padding_free else [],
    )


def _asked_backend() -> str | None:
    """Return `attn_impl`. The trainer does not keep it, but the pipeline that called the trainer does."""
    for variables in callers_variables():
        args: Any = getattr(variables.get("self"), "args", None)
        if hasattr(args, "attn_impl"):
            return args.attn_impl
    return None


def find_source(trainer: Any, dataset: Any, *, training: bool) -> FoundSource | None:
    kind: DatasetKind = "examples" if trainer.template.use_chat_template else "texts"
    if hasattr(dataset, "packed_idx"):
        watched = copy.copy(dataset)
        watched.dataset = _RecordingDataset(dataset.dataset)
        return FoundSource(kind, watched.dataset.rows, watched=watched)
    if hasattr(dataset, "packing_interval"):
        # Its workers cannot be copied, and are idle between rounds.
        return FoundSource(kind, watched=copy.copy(dataset))
    if hasattr(dataset, "encode_func"):
        return FoundSource(kind, watched=copy.copy(dataset))  # It counts the rows that it had to replace.
    return None if hasattr(trainer, "generation_config") else FoundSource(kind)


class _RecordingDataset:
    """A dataset that keeps the first examples that are read from it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = copy.copy(dataset)
        self.rows: list[Any] = []

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        row = self.dataset[index]
        if isinstance(row, Mapping) and len(self.rows) < _MOST_RECORDED:
            self.rows.append(copy.deepcopy(row))
        return row
