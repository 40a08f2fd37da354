import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from fixtures.builders.wrappers import OwnModel
from probes.checks.batch_audit import audit_batch
from probes.layout import masks
from probes.runtime.build_call import new_call


@pytest.mark.parametrize("mode", ["bool-mask", "block-mask"])
@pytest.mark.parametrize("cells", [50, 130, 1 << 21])
def test_open_cells_are_counted_however_the_mask_is_sliced(mode, cells, monkeypatch):
    monkeypatch.setattr(masks, "_CELLS", cells)
    batch = batch_for(mode)
    for query, key in ((22, 23), (37, 2), (39, 16)):
        batch["attention_mask"][0, 0, query, key] = mode == "bool-mask"
    (finding,) = audit_batch(new_call(tiny(), batch, LENGTHS))
    assert "3 cell(s)" in finding.message and "token 22 can see token 23" in finding.message


class LargestNewTensor(TorchDispatchMode):
    def __init__(self, known):
        super().__init__()
        self.known, self.bytes = known.untyped_storage().data_ptr(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != self.known:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("stray", [False, True])
def test_a_large_mask_is_never_copied(stray):
    lengths = [128] * 48
    batch = batch_for("bool-mask", lengths)
    mask = batch["attention_mask"].tril_().logical_or_(torch.tensor(stray))
    model = OwnModel(lambda query, key, value, mask=None: value)
    with LargestNewTensor(mask) as largest:
        result = probes.check(model, {"input_ids": batch["input_ids"], "mask": mask}, lengths, causal=True, quick=True)
    assert ("mask-open-cells" in result.codes) == stray
    assert largest.bytes < mask.nbytes / 2


@pytest.mark.parametrize(
    "column, position, message",
    [
        (9, 9, "do not restart at example 2"),
        (21, 0, "restart inside example 3, after its first 6 token(s)"),
        (3, 8, "jump to 8"),
    ],
)
def test_wrong_positions_are_put_in_plain_words(column, position, message):
    batch = batch_for()
    batch["position_ids"][0, column] = position
    assert message in audit_batch(new_call(tiny(), batch, LENGTHS))[0].message
