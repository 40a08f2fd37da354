"""What a command tells the processes that it starts, and what they answer. Imports nothing heavy."""

import json
import os
import time
from collections.abc import MutableMapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

VARIABLE = "PROBES_ORDERS"
STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class LaunchConfig:
    #: The folder for all that a rehearsal writes. None for a real run, which only gets the guard.
    scratch: str | None = None
    tiny: bool = False
    #: The options of `check_trainer`, or of the guard.
    options: dict[str, bool] = field(default_factory=dict)
    #: By phase, the arguments of the `Source` that holds its examples.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)

    def pass_on(self, environment: MutableMapping[str, str]) -> None:
        others = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", STARTUP)]
        environment["PYTHONPATH"] = os.pathsep.join([STARTUP, *others])
        environment[VARIABLE] = json.dumps(asdict(self))

    def path(self, *names: str) -> Path:
        assert self.scratch is not None
        return Path(self.scratch, *names)

    def note(self, kind: str, text: str) -> None:
        """Leave a message for the keeper. Their names sort by time."""
        name = f"{time.time_ns()}-{os.getpid()}"
        self.path(name).write_text(text, encoding="utf-8", errors="surrogateescape")
        self.path(name).replace(self.path(kind, name))

    def notes(self, kind: str) -> list[str]:
        files = sorted(self.path(kind).iterdir())
        return [file.read_text(encoding="utf-8", errors="surrogateescape") for file in files]

    def is_enforced(self) -> bool:
        """Whether the kernel holds the run's changes to files for the keeper to answer."""
        return self.path("enforced").exists()

    def answer(self, **outcome: Any) -> None:
        """The first answer ends the run."""
        self.note("outcomes", json.dumps(outcome))

    def end(self, **outcome: Any) -> NoReturn:
        """Answer, and wait to be killed. Returning or exiting would let the script, or its caller, go on."""
        self.answer(**outcome)
        keeper = int(self.path("keeper").read_text())
        while self.path().exists() and _is_running(keeper):
            time.sleep(0.2)
        os._exit(3)


def received() -> LaunchConfig:
    return LaunchConfig(**json.loads(os.environ[VARIABLE]))


def _is_running(pid: int) -> bool:
    import psutil

    return bool(psutil.pid_exists(pid))
