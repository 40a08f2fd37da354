"""From rows in the usual fine-tuning formats to tokenized examples."""

from .columns import is_histogram
from .examples import MAX_TOKENS, Example, Text, plain, tokenize, within_vocabulary
from .for_trainers import trainer_rows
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
    "tokenize",
    "trainer_rows",
    "within_vocabulary",
]
