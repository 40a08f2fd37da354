"""OpenRLHF's SFT trainer and its PPO actor. Their steps are in `openrlhf_steps.py`."""

from pathlib import Path
from typing import Any

from ..launch.import_hooks import Original, Wrapper
from ..loops.session import claiming

NAME = "openrlhf"
_SFT = "openrlhf.trainer.sft_trainer:SFTTrainer"


def hooks() -> dict[str, Wrapper]:
    return {
        "openrlhf.models.actor:Actor.__init__": claiming,
        f"{_SFT}.fit": _fit,
        "openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.training_step": _training_step,
    }


def dry_run_hooks(output: Path) -> dict[str, Wrapper]:
    return {f"{_SFT}.__init__": _without_wandb}


def _fit(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    from .openrlhf_steps import guarded_fit

    with guarded_fit(NAME, trainer, original):
        return original(trainer, *args, **kwargs)


def _training_step(
    original: Original, trainer: Any, experience: Any, kl_ctl: float, step: int, *args: Any, **kwargs: Any
) -> Any:
    from .openrlhf_steps import before_training_step

    before_training_step(NAME, trainer, original, experience, kl_ctl, step)
    return original(trainer, experience, kl_ctl, step, *args, **kwargs)


def _without_wandb(original: Original, trainer: Any, model: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    strategy.args.logger.wandb.key = None  # With a key it logs in, even where wandb is switched off.
    original(trainer, model, strategy, *args, **kwargs)
