"""What the commands share: their flags, their output, and their exit status. Nothing here imports torch at its top."""

from .commands import AS_MODULE
from .flags import add_data, add_effort, add_loss, add_model, add_training_command
from .parser import new_parser
from .replying import Reply, answer
from .reporting import begin, progress, quiet_libraries, record_reply, run
from .sources import data_source, source_files, source_tokenizer, training_command
from .values import at_least, backend_name, mode_name, token_count

__all__ = [
    "AS_MODULE",
    "Reply",
    "add_data",
    "add_effort",
    "add_loss",
    "add_model",
    "add_training_command",
    "answer",
    "at_least",
    "backend_name",
    "begin",
    "data_source",
    "mode_name",
    "new_parser",
    "progress",
    "quiet_libraries",
    "record_reply",
    "run",
    "source_files",
    "source_tokenizer",
    "token_count",
    "training_command",
]
