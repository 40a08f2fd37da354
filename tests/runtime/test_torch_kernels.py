"""Models that call torch's own attention kernels, with a BlockMask or an object of offsets for their boundaries."""

import json
import pickle
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import probes
from fixtures.builders import torch_kernels as own
from fixtures.builders.torch_kernels import LENGTHS, Decoder
from fixtures.stacks.stand_ins import varlen_attention
from probes.layout.mark_objects import as_data, from_data
from probes.layout.pytrees import fingerprint
from probes.training.recording import running_here

pytestmark = pytest.mark.usefixtures("no_repair_search")
needs_varlen = pytest.mark.skipif(not find_spec("torch.nn.attention.varlen"), reason="needs a newer torch")
LATE = [[10, 5, 11], [14, 12]]
SPLIT = [[9, 6, 11], [14, 5, 7]]


def check(attend, marks, **options):
    batch = {"tokens": own.tokens(), "marks": marks}
    return probes.check(Decoder(attend), batch, LENGTHS, **{"causal": True, "quick": True, "diagnose": False} | options)


@pytest.mark.parametrize(
    "mask, verdict",
    [
        pytest.param(own.document_mask, "isolated", id="sound"),
        pytest.param(partial(own.document_mask, window=4), "isolated", id="a window"),
        pytest.param(partial(own.document_mask, LATE), "leaks", id="a boundary late"),
        pytest.param(partial(own.document_mask, SPLIT), "inconclusive", id="a boundary inside an example"),
        pytest.param(lambda: own.with_stale_tables(own.document_mask()), "leaks", id="stale tables"),
    ],
)
def test_a_block_mask_is_rebuilt_for_an_example_alone(mask, verdict):
    result = check(own.flex, mask())
    assert result.verdict == verdict, result
    assert "your flex_attention kernel is not tested" in str(result.measures["stand_ins"])


@pytest.mark.parametrize("lengths, verdict", [(LENGTHS, "isolated"), (SPLIT, "inconclusive")])
def test_a_dense_mask_with_a_boundary_inside_an_example_is_not_cleared(lengths, verdict):
    def attend(q, k, v, mask):
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2)

    document = own.example_numbers(lengths)
    result = check(attend, (document[:, None, :, None] == document[:, None, None]).tril())
    assert result.verdict == verdict
    assert ("boundary inside example 5, after its first 5 token(s)" in str(result)) == (lengths is SPLIT)


@pytest.mark.slow
def test_chunks_from_the_start_of_each_example_are_kept():
    chunks = [[5, 4, 5, 1, 5, 5, 1], [5, 5, 4, 5, 5, 2]]
    assert check(own.flex, own.document_mask(chunks)).verdict == "isolated"


def test_compiled_flex_attention_with_a_mask_for_each_kind_of_layer():
    def attend(q, k, v, marks):
        return own.compiled_flex(q, k, v, marks["full"]) + own.compiled_flex(q, k, v, marks["sliding"])

    marks = {"full": own.document_mask(), "sliding": own.document_mask(window=4)}
    assert check(attend, marks).verdict == "isolated"


@needs_varlen
@pytest.mark.parametrize(
    "kind, lengths, verdict",
    [
        (own.VarlenMetadata, LENGTHS, "isolated"),
        (own.PackedSeqParams, LENGTHS, "isolated"),
        (own.VarlenMetadata, LATE, "leaks"),
        (own.PackedSeqParams, SPLIT, "differs"),
    ],
)
def test_an_object_of_offsets_is_rebuilt_for_an_example_alone(kind, lengths, verdict):
    result = check(own.varlen, own.offsets(lengths, kind))
    assert result.verdict == verdict, result
    assert "your varlen_attn kernel is not tested" in str(result.measures["stand_ins"])


@needs_varlen
def test_a_longest_length_that_is_too_short_is_not_inherited():
    assert check(own.varlen, own.offsets()._replace(max_q=12)).verdict == "differs"


@needs_varlen
def test_a_float32_model_that_casts_for_its_kernel_is_compared_without_the_cast():
    result = check(partial(own.varlen, dtype=torch.bfloat16), own.offsets())
    assert result.verdict == "isolated"
    assert "float32 arithmetic" in str(result.measures["stand_ins"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "attend, marks, code",
    [
        (own.flex, own.document_mask, "mask-open-cells"),
        pytest.param(own.varlen, own.offsets, "offsets-disagree", marks=needs_varlen),
    ],
)
def test_the_cause_is_found_inside_the_object_and_its_fix_is_tried(attend, marks, code):
    result = check(attend, marks([[15, 11], [14, 12]]), diagnose=True)
    assert [finding.tried for finding in result.findings if finding.code == code] == ["isolated"]


@needs_varlen
@pytest.mark.parametrize("attend, marks", [(own.compiled_flex, own.document_mask), (own.varlen, own.offsets)])
def test_a_whole_step_runs_with_checkpointing_and_gives_plain_attentions_gradients(attend, marks):
    def plain(q, k, v, marks):
        return varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), marks.cu_seq_q).view_as(q)

    def gradient(model, marks):
        checkpoint(model, own.tokens(), marks, use_reentrant=False).square().sum().backward()
        return model.qkv.weight.grad

    code = flex_attention.__code__
    model = Decoder(attend)
    with running_here([model]):
        torch.testing.assert_close(gradient(model, marks()), gradient(Decoder(plain), own.offsets()), atol=1e-3, rtol=0)
    assert flex_attention.__code__ is code


def test_a_mask_of_another_size_is_refused_as_the_real_kernel_refuses_it():
    assert check(own.flex, own.document_mask([[20], [20]])).verdict == "unsupported"


def test_a_mask_travels_as_data_and_attends_as_before():
    batch = {"tokens": own.tokens(), "marks": own.with_stale_tables(own.document_mask(window=9))}
    sent = from_data(pickle.loads(pickle.dumps(as_data(batch))), own={})
    model = Decoder(own.flex)
    with running_here([model]):
        assert torch.equal(model(**sent), model(**batch))
    assert fingerprint(sent) == fingerprint(batch)


@pytest.mark.parametrize("marks", [own.document_mask, partial(own.offsets, kind=own.PackedSeqParams)])
def test_fingerprints_tell_marks_apart_by_what_they_hold(marks):
    assert fingerprint({"marks": marks()}) == fingerprint({"marks": marks()}) != fingerprint({"marks": marks(LATE)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "targets, verdict", [("own", "isolated"), ("the next example's", "leaks"), ("the next row's", "leaks")]
)
def test_capture_reads_a_loss_that_applies_the_head_itself(targets, verdict):
    """Row 0 ends inside a document that goes on in row 1, so its last target is right. A roll's is not."""
    stream = own.tokens([[53]])[0]
    tokens = stream[:-1].view(2, 26)
    labels = tokens.flatten().roll(-1) if targets == "the next row's" else stream[1:].clone()
    if targets != "the next example's":
        labels[[8, 14, 39]] = -100
    model = Decoder(own.flex, skips_head=True)
    with probes.capture(model, LENGTHS, causal=True, quick=True, diagnose=False) as seen:
        own.next_token_loss(model.head(model(tokens, own.document_mask())), labels).backward()
    assert seen.result.verdict == verdict, seen.result


@pytest.mark.slow
def test_a_loss_with_no_head_to_be_found_is_still_measured_unpacked():
    def loss(model, batch):
        return model(**batch).square().mean()

    model = Decoder(own.flex, skips_head=True)
    del model.head
    batch = {"tokens": own.tokens(LENGTHS[:1]), "marks": own.document_mask(LENGTHS[:1])}
    result = probes.check(model, batch, LENGTHS[:1], causal=True, call=loss, diagnose=False)
    assert result.measures["unpacked_loss"] == pytest.approx(result.measures["packed_loss"], rel=1e-4)


@needs_varlen
@pytest.mark.slow
def test_each_rank_of_a_sharded_model_gets_the_verdict_on_its_own_marks(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "fixtures.workers.mark_objects", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads((tmp_path / "0.json").read_text()) == {"flex": "isolated", "varlen": "isolated"}
    assert json.loads((tmp_path / "1.json").read_text()) == {"flex": "leaks", "varlen": "leaks"}
