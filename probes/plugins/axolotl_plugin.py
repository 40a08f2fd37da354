"""The guard for Axolotl. In the YAML file: `plugins: [probes.plugins.axolotl_plugin.PackingGuardPlugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from ..training.guard import PackingGuard


class PackingGuardArguments(BaseModel):
    packing_guard_warn: bool = False
    packing_guard_quick: bool = False
    packing_guard_strict: bool = False
    packing_guard_repair: bool = False
    packing_guard_budget: float | None = None


class PackingGuardPlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.{PackingGuardArguments.__name__}"

    def add_callbacks_post_trainer(self, cfg: Any, trainer: Any) -> list[PackingGuard]:
        options: dict[str, Any] = {
            name: bool(cfg.get(f"packing_guard_{name}")) for name in ("warn", "quick", "strict", "repair")
        }
        if cfg.get("packing_guard_budget") is not None:
            options["budget"] = cfg["packing_guard_budget"]
        return [PackingGuard(**options)]
