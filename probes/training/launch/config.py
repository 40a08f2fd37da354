"""What a command tells the processes that it starts, and what they answer. Imports nothing heavy."""

import json
import os
import time
from collections.abc import MutableMapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

VARIABLE = "PROBES_LAUNCH_CONFIG"
STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class LaunchConfig:
    """How a run is followed. It reaches each process as JSON in the environment."""

    #: The folder for all that a dry run writes. None for a real run, which only gets the guard.
    scratch: str | None = None
    tiny: bool = False
    #: The options of `check_trainer`, or of the guard.
    options: dict[str, Any] = field(default_factory=dict)
    #: By phase, the arguments of the `Source` that holds its examples.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The tokenizer for a source that is text, where the run has no Trainer.
    tokenizer: str | None = None

    def export_to(self, environment: MutableMapping[str, str]) -> None:
        """Make each Python that starts in `environment` install our hooks with this config."""
        python_path = environment.get("PYTHONPATH", "").split(os.pathsep)
        others = [folder for folder in python_path if folder not in ("", STARTUP)]
        environment["PYTHONPATH"] = os.pathsep.join([STARTUP, *others])
        environment[VARIABLE] = json.dumps(asdict(self))

    def path(self, *names: str) -> Path:
        """Return a path in the scratch folder."""
        assert self.scratch is not None
        return Path(self.scratch, *names)

    def post(self, kind: str, text: str) -> None:
        """Leave a message for the supervisor. Their names sort by time."""
        name = f"{time.time_ns()}-{os.getpid()}"
        self.path(name).write_text(text, encoding="utf-8", errors="surrogateescape")
        self.path(name).replace(self.path(kind, name))

    def messages(self, kind: str, *, remove: bool = False) -> list[str]:
        """Return the messages of this kind, oldest first."""
        texts = []
        for file in sorted(self.path(kind).iterdir()):
            texts.append(file.read_text(encoding="utf-8", errors="surrogateescape"))
            if remove:
                file.unlink()
        return texts

    def is_enforced(self) -> bool:
        """Return whether the kernel holds the run's changes to files for the supervisor to answer."""
        return self.path("enforced").exists()

    def answer(self, **outcome: Any) -> None:
        """Post the outcome of the run. The first one ends it."""
        self.post("outcomes", json.dumps(outcome))

    def end(self, **outcome: Any) -> NoReturn:
        """Answer, and wait to be killed. Returning or exiting would let the script, or its caller, go on."""
        self.answer(**outcome)
        supervisor = int(self.path("supervisor").read_text())
        while self.path().exists() and _is_running(supervisor):
            time.sleep(0.2)
        os._exit(3)


def inherited_config() -> LaunchConfig:
    """Return the config that this process was started with."""
    return LaunchConfig(**json.loads(os.environ[VARIABLE]))


def _is_running(pid: int) -> bool:
    import psutil

    return bool(psutil.pid_exists(pid))
