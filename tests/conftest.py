import gc
import os
from collections import Counter

import pytest
import torch
from hypothesis import settings

from probes import RepairError

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases_seen = Counter()
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled:
            if cases_seen[item.function] % sampled.args[0]:
                item.add_marker(sampled.kwargs.get("rest", "slow"))
            cases_seen[item.function] += 1
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Hide what earlier modules left from the garbage collector, which would walk all of torch again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_repair_search(monkeypatch):
    """Have a diagnosis find no repair at once. The search is most of its time, and comes after the verdict."""

    def lightest(search):
        raise RepairError("This test seeks no repair.")

    monkeypatch.setattr("probes.repair.search.Search.lightest", lightest)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Llama with a chat tokenizer, saved as a user's checkpoint would be."""
    from fixtures.builders.models import byte_tokenizer, tiny

    folder = tmp_path_factory.mktemp("model")
    tiny(max_position_embeddings=1024).save_pretrained(folder)
    byte_tokenizer(chat=True).save_pretrained(folder)
    return str(folder)
