"""Judging from outside where the packer is out of reach, and rows are split over ranks. Every rank must call these."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...checks.options import Options
from ...codes import finding
from ...diagnosis.merge import with_evidence
from ...evidence import Evidence
from ...measures import stand_in
from ...results import Result
from ...runtime import introspect
from ...runtime.embedding_tap import first_tensor
from ..packing_setup import Setup
from .examples import StepExamples
from .judge import judge_outside
from .peers import Peers
from .placing import TagIndex, hashed
from .reordering import PackedBatch
from .stepper import Stepper

#: A source example may be in the step if this share of its runs of so many tokens are.
_RUN = 3
_SHARE_FOUND = 0.5


def judge_in_place(
    model: nn.Module,
    run: Callable[[list[Any]], Any],
    batches: Sequence[Mapping[str, Any]],
    owners: Sequence[Tensor],
    options: Options,
    *,
    name: str = "train",
    leader: int = 0,
    end_tokens: Collection[int] = (),
    setup: Setup | None = None,
) -> Result:
    """Judge `run(batches)`, which is given whole rows and goes on to the backward pass. All get the `leader`'s.

    `owners` are each batch's [rows, tokens] example numbers. `end_tokens` adds to the config's EOS.
    """
    peers = Peers()
    device = introspect.input_device(model)
    on_device = [[key for key, value in batch.items() if _is_on_an_accelerator(value)] for batch in batches]
    on_host = tree_map_only(Tensor, Tensor.cpu, [dict(batch) for batch in batches])
    are_alike = len(set(peers.gather(str([owner.tolist() for owner in owners])))) == 1
    on_host, on_device, owners = peers.from_rank(leader, (on_host, on_device, list(owners)))
    config = getattr(introspect.find_core(model), "config", None)
    ends = {*end_tokens, *introspect.token_ids(config, "^eos_token_id$")}
    packed = [PackedBatch(batch, owner, ends) for batch, owner in zip(on_host, owners, strict=True)]
    examples = [
        {**example, "place": (number, own)}
        for number, batch in enumerate(packed)
        for own, example in enumerate(batch.examples())
    ]

    def step(examples: list[dict[str, Any]]) -> Any:
        rebuilt = []
        for number, (batch, keys) in enumerate(zip(packed, on_device, strict=True)):
            own = {example["place"][1]: example["input_ids"] for example in examples if example["place"][0] == number}
            arguments = batch.with_examples(own)
            rebuilt.append(arguments | {key: arguments[key].to(device) for key in keys})
        return run(rebuilt)

    can_be_reordered = all(batch.can_be_reordered for batch in packed)
    takes: Any = "any order" if can_be_reordered else "as given"
    result = judge_outside(model, step, examples, options, name=name, keep_tokens=ends, takes=takes, setup=setup)
    if are_alike:
        return result
    used = stand_in("the other ranks' batches", "one rank's batches on every rank")
    return with_evidence(result, [Evidence.from_findings("ranks", coverage=[used])])


def _is_on_an_accelerator(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type != "cpu"


def judge_shards(
    model: nn.Module,
    rerun: Callable[[], Any],
    examples: Sequence[Sequence[int]],
    options: Options,
    *,
    name: str = "train",
) -> Result:
    """Judge the model calls that `rerun` makes on this rank's part of the rows. Other ids are fed at the embedding.

    `examples` must be the same on every rank, and include those that the rows are made of.
    """
    embedding = introspect.find_embedding(introspect.unwrap(model))
    stepper = Stepper(model, embedding, int(options.seed))
    seen = stepper.guarded(lambda: stepper.run(lambda _: rerun(), []))
    rows = [visit.ids.numpy() for visit in seen.visits if visit.ids is not None]
    candidates = _likely_in(examples, [ids.ravel() for of_rank in stepper.peers.gather(rows) for ids in of_rank])
    present = _mostly_placed(candidates, rows, stepper.peers) if candidates else []
    if len(present) < 2 or embedding is None:
        reason = seen.failure or "Fewer than two of the known examples were found in the ranks' parts of the rows."
        message = f"Each rank holds only a part of the row. {reason}"
        fix = "Use probes.check_step, with the function that packs."
        return Result(name, "inconclusive", [finding("cannot-probe", message, fix=fix)])
    given = StepExamples(present, (), None)
    index = TagIndex(given, range(given.count), [given.ids])
    tokens_by_ids = {ids.tobytes(): index.place([ids]).tokens for ids in rows}

    def step(examples: list[list[int]]) -> None:
        wanted = np.concatenate(examples)

        def feed(module: nn.Module, args: Any, kwargs: Any) -> Any:
            ids = first_tensor(args, kwargs)
            tokens = None if ids is None else tokens_by_ids.get(ids.cpu().numpy().tobytes())
            if ids is None or tokens is None:
                return None
            fed = (
                torch.from_numpy(np.where(tokens >= 0, wanted[tokens], ids.cpu().numpy().ravel())).to(ids).view_as(ids)
            )
            return tree_map_only(Tensor, lambda value: fed if value is ids else value, (args, kwargs))

        with embedding.register_forward_pre_hook(feed, with_kwargs=True):
            rerun()

    return judge_outside(model, step, present, options, name=name, takes="as given")


def _likely_in(examples: Sequence[Sequence[int]], rows: list[np.ndarray]) -> list[list[int]]:
    """Return the distinct examples that most of whose short runs of tokens occur in these rows."""

    def runs(ids: np.ndarray) -> np.ndarray:
        return hashed([ids[start : len(ids) - _RUN + 1 + start] for start in range(_RUN)])

    known = set(np.concatenate([np.zeros(0, np.int64), *(runs(ids) for ids in rows if len(ids) >= _RUN)]).tolist())
    likely = {}
    for example in examples:
        own = runs(np.asarray(example)).tolist() if len(example) >= _RUN else []
        if own and sum(run in known for run in own) >= _SHARE_FOUND * len(own):
            likely[tuple(example)] = list(example)
    return list(likely.values())


def _mostly_placed(candidates: list[list[int]], rows: list[np.ndarray], peers: Peers) -> list[list[int]]:
    """Return those of the examples that the aligner finds most of, on all ranks together."""
    given = StepExamples(candidates, (), None)
    index = TagIndex(given, range(given.count), [given.ids])
    found = np.zeros(len(given.ids))
    for ids in rows:
        tokens = index.place([ids]).tokens
        found[tokens[tokens >= 0]] = 1
    shares = given.total(peers.summed(found) > 0) / given.lengths
    return [example for example, share in zip(candidates, shares, strict=True) if share > _SHARE_FOUND]
