"""One rank answers its own collectives while it probes. The other rank here is torch's fake, which sends nothing."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from probes.errors import CannotProbe
from probes.runtime.distributed.collectives import SplitRow, by_itself


@pytest.fixture(autouse=True)
def two_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


def test_collectives_are_answered_as_if_every_rank_held_this_batch():
    total = torch.tensor([3.0])
    largest = torch.tensor([3.0])
    parts = [torch.zeros(1), torch.zeros(1)]
    joined = torch.zeros(2)
    with by_itself():
        dist.all_reduce(total)
        dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True).wait()
        dist.all_gather(parts, largest)
        dist.all_gather_into_tensor(joined, largest)
    assert torch.cat([total, largest, *parts, joined]).tolist() == [6, 3, 3, 3, 3, 3]
    dist.all_reduce(total)
    assert total == 6


def test_what_one_rank_cannot_answer_is_refused():
    with by_itself():
        with pytest.raises(SplitRow):
            dist.all_to_all_single(torch.zeros(2), torch.ones(2))
        with pytest.raises(CannotProbe, match="cannot do alone"):
            dist.reduce(torch.ones(1), 0)
