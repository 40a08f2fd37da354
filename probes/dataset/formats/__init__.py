"""From rows in the usual fine-tuning formats to tokenized examples."""

from .examples import MAX_TOKENS, Example, Text, plain, tokenize, within_vocabulary
from .for_trainers import trainer_rows
from .histograms import is_histogram, read_histogram
from .source import Source, examples_in, read_examples

__all__ = [
    "MAX_TOKENS",
    "Example",
    "Source",
    "Text",
    "examples_in",
    "is_histogram",
    "plain",
    "read_examples",
    "read_histogram",
    "tokenize",
    "trainer_rows",
    "within_vocabulary",
]
