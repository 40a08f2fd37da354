"""ms-swift. Its packed dataset is a list of places in an unpacked one, which is tokenized as it is read."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .answers import Found, SettingAdvice, Setup, named, on_the_stack

NAME = "ms-swift"
PACKAGE = "swift"
DISTRIBUTION = "ms-swift"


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
    pipelines: Any = (getattr(each.get("self"), "args", None) for each in on_the_stack())
    asked = next((args.attn_impl for args in pipelines if hasattr(args, "attn_impl")), None)
    settings = named(template, "packing", "padding_free", "max_length", "truncation_strategy") | {"attn_impl": asked}
    how = "Set packing: false and padding_free: false" if template.packing else "Set padding_free: false"
    return Setup(
        bool(template.packing),
        settings,
        backend="flash_attention_2" if asked == "flash_attn" else asked,
        remedies=[SettingAdvice(how)] if template.padding_free else [],
    )


def find_source(trainer: Any, dataset: Any, *, training: bool) -> Found | None:
    kind: Any = "examples" if trainer.template.use_chat_template else "texts"
    if hasattr(dataset, "packed_idx"):
        watched = copy.copy(dataset)
        watched.dataset = noted = _Noted(dataset.dataset)
        return Found(kind, noted.rows, watched=watched)
    if hasattr(dataset, "packing_interval"):
        return Found(kind, watched=copy.copy(dataset))  # Its workers cannot be copied, and are idle between rounds.
    if hasattr(dataset, "encode_func"):
        return Found(kind, watched=copy.copy(dataset))  # It counts the rows that it had to replace.
    return None if hasattr(trainer, "generation_config") else Found(kind)


class _Noted:
    """A dataset that keeps each example that is read from it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = copy.copy(dataset)
        self.rows: list[Any] = []

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        row = self.dataset[index]
        if isinstance(row, Mapping):
            self.rows.append(copy.deepcopy(row))
        return row
