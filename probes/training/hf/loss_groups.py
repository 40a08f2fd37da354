"""Which examples are meant to meet in the loss of each of TRL's trainers."""

from ...loss.objective import LossGroup

#: What one row of the trainer's data is, by the name of TRL's class. A subclass inherits its entry.
#: SFTTrainer has none, since its subclasses bring losses of every kind.
LOSS_GROUPS: dict[str, LossGroup] = {
    "DPOTrainer": "pair",
    "RewardTrainer": "pair",
    "KTOTrainer": "example",  # The KL term that a batch shares takes no gradient.
    "GRPOTrainer": "example",  # A prompt's completions meet in the advantages, which are fixed before the loss.
    "RLOOTrainer": "example",
    "DistillationTrainer": "example",
    "GKDTrainer": "example",
}


def trl_classes(trainer: object) -> list[type]:
    """Return the classes of TRL that this trainer is an instance of, the most derived first."""
    return [cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]


def declared_group(trainer: object) -> LossGroup | None:
    """Return what each row of this trainer's data is to its loss. None for a trainer that is not in the table."""
    for cls in trl_classes(trainer):
        if cls.__name__ in LOSS_GROUPS:
            return LOSS_GROUPS[cls.__name__]
    return None
