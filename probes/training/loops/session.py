"""The stacks that have an adapter, and how this process guards them. It imports nothing heavy.

An adapter is a module in `adapters/` with the names of `StackAdapter`, listed in `STACKS`:

    def hooks() -> dict[str, Wrapper]:
        return {"stack.engine:Engine.__init__": claiming, "stack.engine:Engine.train_batch": _train_batch}

    def _train_batch(original, engine, batch):
        guard = SESSION.guard_of(engine, lambda: LoopRun(NAME, {"model": engine.module}, ...))
        guard.before_update(EngineStep(engine, batch))
        return original(engine, batch)

Both commands install the hooks of every adapter. A plug-in installs one's with `SESSION.plug_in(adapter)`.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..launch.config import LaunchConfig
from ..launch.import_hooks import ImportHooks, Original, Wrapper

if TYPE_CHECKING:
    from .guard import LoopGuard
    from .step import LoopRun

#: The modules in `adapters/` that are a `StackAdapter`.
STACKS: tuple[str, ...] = ("torchtitan", "lightning", "verl", "openrlhf")


class StackAdapter(Protocol):
    """The names that the module of each stack with a loop of its own has."""

    NAME: str

    def hooks(self) -> dict[str, Wrapper]:
        """Return wrappers for its functions, by "module:name", that hand each step to the guard."""

    def dry_run_hooks(self, output: Path) -> dict[str, Wrapper]:
        """Return those that a dry run adds, so that it publishes nothing and writes only to `output`."""


class Session:
    """What the command, and any plug-in, ask of the guards in this process."""

    def __init__(self) -> None:
        #: None unless a command started this process.
        self.config: LaunchConfig | None = None
        #: Whether a Trainer, a stack's adapter or the script's own guard is at work.
        self.is_claimed = False
        #: Called when that begins, so that the hooks for a plain loop can be taken off.
        self.on_claim: Callable[[], None] = lambda: None
        #: The last tokenizer that the run loaded. Only a command notes it.
        self.tokenizer: Any = None
        #: Returns the files that a dry run changed only in a copy, and that native code may have read.
        self.changed_unseen: Callable[[], list[str]] = list
        self._plugged_in: dict[str, Any] = {}
        self._hooked: set[str] = set()
        self._guards: dict[int, tuple[object, LoopGuard]] = {}

    def follow(self, config: LaunchConfig, hooks: ImportHooks) -> None:
        """Install every adapter's hooks, in a process that a command started."""
        self.config = config
        for name in STACKS:
            adapter: Any = import_module(f"..adapters.{name}", __package__)
            self._hook(adapter, hooks)
            if config.scratch is not None:
                for target, wrapper in adapter.dry_run_hooks(config.path("output")).items():
                    hooks.wrap(target, wrapper)

    def plug_in(self, adapter: StackAdapter, **settings: Any) -> None:
        """Guard this stack from now on, whether or not it has been imported. `settings` are `GuardSettings`."""
        self._plugged_in = settings
        if adapter.NAME not in self._hooked:
            hooks = ImportHooks()
            sys.meta_path.insert(0, hooks)
            self._hook(adapter, hooks)
            hooks.catch_up()

    def _hook(self, adapter: StackAdapter, hooks: ImportHooks) -> None:
        self._hooked.add(adapter.NAME)
        for target, wrapper in adapter.hooks().items():
            hooks.wrap(target, wrapper)

    def claim(self) -> None:
        """Have the hooks for a plain loop stand back. Call it before the stack's first forward pass."""
        self.is_claimed = True
        self.on_claim()

    def guard_of(self, owner: object, describe: Callable[[], "LoopRun"]) -> "LoopGuard":
        """Return the guard of this trainer or engine. The first call starts it, on the run that `describe` gives."""
        if id(owner) not in self._guards:
            self.claim()
            self._guards[id(owner)] = (owner, self.start(describe(), **self._plugged_in))
        return self._guards[id(owner)][1]

    def release(self, owner: object) -> None:
        """Write the last record of this trainer's guard, if it has one. Otherwise that is done as Python exits."""
        if id(owner) in self._guards:
            self._guards.pop(id(owner))[1].close()

    def start(self, run: "LoopRun", **own: Any) -> "LoopGuard":
        """Return a new guard. `own` are the `GuardSettings` that the script gave, to which a command's flags add."""
        from .first_step import FirstStepCheck
        from .guard import GuardSettings, LoopGuard

        config = self.config
        if config is None:
            return LoopGuard(run, GuardSettings(**own))
        settings = GuardSettings(**own).under(config, self.tokenizer)
        if config.scratch is None:
            return LoopGuard(run, settings)
        return FirstStepCheck(run, settings, config, self.changed_unseen)


SESSION = Session()


def claiming(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for a function that shows a stack to be at work, such as its trainer's constructor."""
    SESSION.claim()
    return original(*args, **kwargs)
