"""Keeping a dry run from reaching trackers, the Hub and other machines."""

import inspect
import re
from types import ModuleType, SimpleNamespace
from typing import Any

from .config import LaunchConfig
from .import_hooks import ImportHooks, Original, Wrapper, skipped, wrap

#: Those that send the training to other machines, where our hooks are not.
_REMOTE = {
    "ray:init": "Ray",
    "modal.app:App.run": "Modal",
    "sagemaker.estimator:EstimatorBase.fit": "SageMaker",
    "sky:launch": "SkyPilot",
    "axolotl.cli.cloud:do_cli_train": "a cloud",
}
#: The methods of `HfApi` that only read. Every other public one is skipped, so a new one is too.
_READS_THE_HUB = re.compile(
    r"(get|list|search|fetch|parse|read|inspect|verify|resolve|download)_\w+|\w+_(info|exists|download)"
    r"|whoami|auth_check|run_as_future"
)


def offline_settings(config: LaunchConfig) -> dict[str, str]:
    """Return the environment variables under which a tracker that the script starts by itself sends nothing."""
    return {
        **dict.fromkeys(("WANDB_MODE", "SWANLAB_MODE"), "disabled"),
        **dict.fromkeys(("DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1"),
        **dict.fromkeys(("CLEARML_OFFLINE_MODE", "COMET_AUTO_LOG_DISABLE"), "1"),
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "debug",
        "MLFLOW_TRACKING_URI": config.path("mlflow").as_uri(),
        "TRACKIO_DIR": str(config.path("trackio")),
    }


def publish_nothing(config: LaunchConfig, hooks: ImportHooks) -> None:
    """Switch off trackers and uploads, and end a run that would move to another machine."""

    def disabled(original: Original, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"mode": "disabled"})

    def stopped_before(service: str) -> Wrapper:
        reason = f"The run would go to {service}, where probes cannot follow. Switch that off, or use the guard."
        return lambda *_, **__: config.end(error=reason)

    for tracker in ("wandb", "swanlab"):
        hooks.wrap(f"{tracker}:init", disabled)
        hooks.wrap(f"{tracker}:login", skipped)
    hooks.wrap("mlflow:set_tracking_uri", skipped)
    hooks.wrap("transformers.utils.hub:PushToHubMixin.push_to_hub", skipped)
    hooks.wrap("datasets.arrow_dataset:Dataset.push_to_hub", skipped)
    hooks.wrap("datasets.dataset_dict:DatasetDict.push_to_hub", skipped)
    hooks.after("huggingface_hub.hf_api", _read_only)
    for target, service in _REMOTE.items():
        hooks.wrap(target, stopped_before(service))


def is_tracker(callback: object) -> bool:
    packages = ("transformers.integrations", "wandb", "swanlab", "mlflow", "comet_ml", "neptune", "clearml", "aim.")
    return any(kind.__module__.startswith(packages) for kind in type(callback).__mro__)


def _read_only(module: ModuleType) -> None:
    """Make each method of `huggingface_hub.HfApi` that could change the Hub do nothing."""

    def pretended(original: Original, api: Any, repo_id: Any = None, *args: Any, **kwargs: Any) -> Any:
        return SimpleNamespace(repo_id=repo_id)

    def download_only(original: Original, api: Any, source: Any = None, dest: Any = None, **kwargs: Any) -> Any:
        if dest is None or str(dest).startswith("hf://"):
            return pretended(original, api)
        return original(api, source, dest, **kwargs)

    for name, method in list(vars(module.HfApi).items()):
        if name.startswith("_") or not inspect.isfunction(method) or _READS_THE_HUB.fullmatch(name):
            continue
        wrap(module.HfApi, name, download_only if name == "sync_bucket" else pretended)
        if hasattr(module, name):
            setattr(module, name, getattr(module.api, name))
