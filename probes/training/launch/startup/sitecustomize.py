"""Python imports this as it starts. It installs our hooks, and then runs the sitecustomize that it hides."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _run(name: str, folders: list[str]) -> None:
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


_here = os.path.dirname(os.path.abspath(__file__))
if "PROBES_LAUNCH_CONFIG" in os.environ:
    try:
        # This may be another environment's Python, which is to get our package and none of its neighbours.
        _run("probes", [os.path.abspath(os.path.join(_here, *[os.pardir] * 4))])
        import_module("probes.training.launch.process_hooks").install()
    except Exception as error:  # Python would print it and carry on, and the run would train for real.
        print(f"probes cannot follow {sys.executable}: {error!r}", file=sys.stderr, flush=True)
        os._exit(2)
_run("sitecustomize", [folder for folder in sys.path if os.path.abspath(folder) != _here])
