import pytest

import probes
from fixtures.builders.models import byte_tokenizer, tiny


@pytest.fixture(scope="session")
def hostile():
    return ["</script><img src=x onerror=alert(1)>", "$5 or $\\frac{", "[/INST]", "\x1b[2J\x00\x07", "漢字", "🙂"]


@pytest.fixture(scope="session")
def report(hostile):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(hostile)
    examples = [tokenizer("".join(hostile) + tail)["input_ids"] for tail in ("ab", "cde", "f")]
    found = probes.survey(tiny(vocab_size=270), tokenizer, examples=examples, modes=["naive", "varlen", "segment-mask"])
    found.environment["model"] = " ".join(hostile)
    return found
