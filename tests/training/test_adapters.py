"""The adapters' logic, on a real Trainer that has a framework's attributes. tests/frameworks runs the real ones."""

from itertools import chain
from types import SimpleNamespace

import pytest
import torch
import transformers

import probes
from fixtures.builders.trainers import plain_trainer, token_data
from probes.training.adapters import adapter_for, axolotl, llamafactory, swift, trl

flattening = transformers.DataCollatorWithFlattening()
EXAMPLES = [{"input_ids": ids} for ids in token_data()["input_ids"]]


def trainer_of(package, **settings):
    trainer = plain_trainer(kind=type("Theirs", (transformers.Trainer,), {"__module__": f"{package}.x"}), **settings)
    trainer.eval_dataset, trainer.args.predict_with_generate = None, False
    return trainer


def test_each_trainer_finds_its_adapter():
    found = [adapter_for(trainer_of(name)) for name in ("llamafactory", "swift", "axolotl", "mine")]
    assert found == [llamafactory, swift, axolotl, trl]


class Packed(torch.utils.data.Dataset):
    """Joins each three examples before the collator sees them, with or without their positions."""

    def __init__(self, marks):
        self.dataset, self.packed_idx, self.marks = EXAMPLES, torch.arange(24).view(8, 3).tolist(), marks

    def __len__(self):
        return len(self.packed_idx)

    def __getitem__(self, index):
        row = [self.dataset[place] for place in self.packed_idx[index]]
        return row if self.marks else [{"input_ids": list(chain(*(each["input_ids"] for each in row)))}]


@pytest.mark.parametrize("marks, verdict", [(True, "isolated"), (False, "leaks")])
def test_swift_reads_the_examples_behind_its_packed_dataset(marks, verdict):
    settings = {"per_device_train_batch_size": 1, "remove_unused_columns": False}
    trainer = trainer_of("swift", data=Packed(marks), collator=lambda rows: flattening(rows[0]), **settings)
    trainer.template = SimpleNamespace(packing=True, padding_free=True, use_chat_template=True)
    result = probes.check_trainer(trainer, quick=True)["train"]
    assert (result.verdict, result.measures["examples"]) == (verdict, 3)
    assert result.measures["boundaries"] == ["the source examples"]
    assert ("Set packing: false and padding_free: false" in repr(result)) == (not marks)


def test_llamafactory_gets_a_fix_in_its_own_words_and_is_told_of_a_fallback():
    def masked(features):
        batch = flattening(features)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    trainer = trainer_of("llamafactory", collator=masked)
    trainer.finetuning_args = SimpleNamespace(stage="sft")
    trainer.add_callback(reporter := transformers.TrainerCallback())
    reporter.model_args = SimpleNamespace(flash_attn="fa2")
    reporter.data_args = SimpleNamespace(packing=True, neat_packing=False, dataset=None, eval_dataset=None)
    report = probes.check_trainer(trainer, source=EXAMPLES, quick=True)
    findings = {each.code: each for each in report["train"].findings}
    assert findings["mask-hides-positions"].fix == "Set neat_packing: true. Tried on this batch: isolated."
    assert "ask for flash_attention_2, but the model runs sdpa" in findings["backend-fallback"].message
    assert report.environment["packing"]["neat_packing"] is False


class Config(dict):
    __getattr__ = dict.get


PRETRAINING = {"pretraining_dataset": [{"type": "pretrain"}]}


@pytest.mark.parametrize(
    "config, training, packs, first_remedy",
    [
        ({"sample_packing": True}, True, True, "sample_packing: false"),
        ({"sample_packing": True}, False, True, "eval_sample_packing: false"),
        ({"sample_packing": True, "eval_sample_packing": False}, False, False, None),
        ({"batch_flattening": True}, True, False, "batch_flattening: false"),
        ({"sample_packing": True, **PRETRAINING}, True, True, "pretrain_multipack_attn: true"),
        ({"pretraining_sample_concatenation": True, **PRETRAINING}, True, True, "sample_packing: true and"),
        ({"wandb_project": "secret", **PRETRAINING}, True, False, None),
    ],
)
def test_what_axolotls_settings_mean(config, training, packs, first_remedy):
    setup = axolotl.setup(SimpleNamespace(axolotl_cfg=Config(config)), training=training)
    assert setup.packs == packs and "secret" not in str(setup.settings)
    assert setup.remedies[0].how.startswith(f"Set {first_remedy}") if first_remedy else not setup.remedies


@pytest.mark.parametrize("kind, expected", [("chat_template", "examples"), ("completion", "texts"), (None, "tokens")])
def test_rows_that_axolotl_did_not_tokenize_may_hold_anything(kind, expected):
    trainer = SimpleNamespace(axolotl_cfg=Config(datasets=[{"type": "alpaca"}, {"type": kind}]))
    assert axolotl.find_source(trainer, EXAMPLES, training=True).kind == expected


def test_an_axolotl_rehearsal_writes_and_sends_nothing(tmp_path):
    (validate,) = axolotl.dry_run_hooks(tmp_path, tiny=False).values()
    config = {"output_dir": "mine", "hub_model_id": "me/mine", "use_wandb": True, "comet_mode": "x", "sequence_len": 8}
    assert validate(lambda cfg: cfg, config) == {"output_dir": str(tmp_path), "sequence_len": 8}


def test_trls_preparation_may_be_called_by_keyword():
    def prepare(self, dataset, processing_class, args, packing, formatting_func, dataset_name):
        return "packed"

    trainer = SimpleNamespace()
    options = {"processing_class": None, "args": None, "packing": True, "formatting_func": str, "dataset_name": "train"}
    assert trl.remembered(prepare, trainer, dataset="raw", **options) == "packed"
    assert trainer._probes_sources == [("packed", "raw")] and trainer._formatting_func is str


@pytest.mark.parametrize("asked", [True, False])
def test_liger_that_train_has_yet_to_apply_is_not_covered(asked):
    trainer = trainer_of("mine", collator=flattening)
    trainer.args.use_liger_kernel = asked
    result = probes.check_trainer(trainer, quick=True)["train"]
    assert ("Liger's kernels" in result.not_covered) == asked


def test_a_trainer_that_can_edit_its_columns_only_once():
    """As Axolotl's does for pretraining, and has done by the time that the guard runs."""

    class WithoutMask(transformers.Trainer):
        def _set_signature_columns_if_needed(self):
            super()._set_signature_columns_if_needed()
            columns = set(self._signature_columns)
            columns.remove("attention_mask")
            self._signature_columns = list(columns)

    trainer = plain_trainer(kind=WithoutMask)
    trainer.get_train_dataloader()
    assert probes.check_trainer(trainer, quick=True).status == 0
