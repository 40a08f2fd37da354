"""The table of commands, and the three ways to type one."""

from typing import NamedTuple

#: What the user types before a command's name. Usage lines, examples and errors repeat the one that was typed.
AS_PROGRAM = "probes "
AS_PACKAGE = "python -m probes "
AS_MODULE = "python -m probes."


class Command(NamedTuple):
    purpose: str
    #: The arguments in its usage line, and those of one example to paste.
    usage: str
    example: str


COMMANDS = {
    "trainer": Command(
        "Check your training script, config or finished run, without training",
        "[FLAGS] (SCRIPT [ITS ARGUMENTS] | --config YAML | OUTPUT_DIR)",
        "--tiny train.py",
    ),
    "leak": Command(
        "Find which ways of packing keep examples apart on a model",
        "MODEL [FLAGS]",
        "llama --tiny",
    ),
    "guard": Command(
        "Train for real, and stop before an update in which examples leak",
        "[FLAGS] SCRIPT [ITS ARGUMENTS]",
        "train.py",
    ),
    "data": Command(
        "See what packing gains on your data, and what it cuts off",
        "MODEL --data FILE --length TOKENS [FLAGS]",
        "HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --length 2k",
    ),
    "ab": Command(
        "Fine-tune briefly with and without a leak, and compare",
        "MODEL --data FILE [FLAGS]",
        "HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --lora",
    ),
    "census": Command(
        "Check many architectures of the installed transformers",
        "(MODEL_TYPE ... | --all) [FLAGS]",
        "llama lfm2",
    ),
    "compare": Command(
        "See whether anything got worse between two saved reports",
        "OLD NEW [FLAGS]",
        "before/report.json after/report.json",
    ),
    "render": Command(
        "Draw a saved report's page and figures again",
        "report.json [FLAGS]",
        "probes-report/leak/report.json",
    ),
}
