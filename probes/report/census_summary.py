"""The summary of a census: a row for each model type."""

import re

from ..layout.mode_names import TREE
from ..results import Record, Report, Result
from .verdict_summary import has_images
from .wording import Summary, setting_of

_JUDGED = ("isolated", "leaks", "differs")
#: The modes whose batches say all that a model could need to know.
_WELL_MARKED = ("block-mask", "position-ids", "varlen")


def results_by_type(record: Record) -> dict[str, dict[str, Result]]:
    """Return the results by model type and by mode."""
    types: dict[str, dict[str, Result]] = {}
    for result in Report.from_dict(record):
        model_type, _, mode = result.name.rpartition("/")
        types.setdefault(model_type, {})[mode] = result
    return types


def repairs_by_type(types: dict[str, dict[str, Result]]) -> dict[str, tuple[str, str]]:
    """Return each type's verdict under position-ids after `isolate`, and its remedy. Empty if none was tried."""
    results = {name: by_mode["position-ids"] for name, by_mode in types.items() if "position-ids" in by_mode}
    if not any("repaired" in result.measures for result in results.values()):
        return {}
    repairs = {}
    for model_type, result in results.items():
        repaired = result.measures.get("repaired", {"verdict": result.verdict, "remedy": ""})
        remedy = "none found" if "reason" in repaired else repaired["remedy"]
        repairs[model_type] = (repaired["verdict"], remedy)
    return repairs


def census_summary(record: Record) -> Summary:
    types = results_by_type(record)
    modes = list(next(iter(types.values())))
    repairs = repairs_by_type(types)
    rows = []
    judged_count = 0
    isolated_count = 0
    for model_type, results in types.items():
        verdicts = [results[mode].verdict for mode in modes]
        rows.append([model_type, *verdicts, *repairs.get(model_type, ()), _remark(results)])
        judged_count += any(verdict in _JUDGED for verdict in verdicts)
        isolated_count += "isolated" in verdicts

    conclusion = f"Judged {judged_count} of {len(types)} model types; some mode is isolated on {isolated_count}."
    if TREE in modes:
        exact = sum(results[TREE].verdict == "isolated" for results in types.values())
        conclusion += f" Under a plain tree mask, {exact} can be tree-packed."
    image_text_types = record["environment"].get("image_text_types")
    if image_text_types and modes != [TREE]:
        with_images = sum(_was_judged_with_images(types[name]) for name in image_text_types)
        conclusion += (
            f" Of the {len(image_text_types)} image-text types, {with_images} were judged with images in the pack."
        )
    columns = ["Model type", *modes]
    verdict_columns = list(range(1, len(columns)))
    unwrapped_columns = [0]
    if repairs:
        mended = sum(verdict == "isolated" for verdict, _ in repairs.values())
        conclusion += f" After probes.isolate(model), {mended} are isolated under position-ids."
        verdict_columns.append(len(columns))
        unwrapped_columns.append(len(columns) + 1)
        columns += ["Repaired", "Remedy"]
    return Summary(
        title="Which architectures keep packed examples apart?",
        setting=setting_of(record["environment"]),
        columns=[*columns, "Where"],
        rows=rows,
        conclusion=conclusion,
        notes=["Each verdict is for a small random copy of the architecture, from its default config."],
        verdict_columns=verdict_columns,
        unwrapped_columns=unwrapped_columns,
    )


def _was_judged_with_images(results: dict[str, Result]) -> bool:
    return any(has_images(result) and result.verdict in _JUDGED for result in results.values())


def _remark(results: dict[str, Result]) -> str:
    """Name the modules that fail even when the batch is right, or say why there is no answer."""
    well_marked = {mode: results[mode] for mode in _WELL_MARKED if mode in results} or results
    for verdict in ("leaks", "differs"):
        for mode, result in well_marked.items():
            modules = result.measures.get("modules")
            if result.verdict == verdict and modules:
                patterns = {_without_numbers(name) or "forward" for name in modules}
                return f"{mode}: {', '.join(sorted(patterns))}"
    for result in well_marked.values():
        if result.verdict == "inconclusive" and result.findings:
            return result.findings[0].message[:160]
    return ""


def _without_numbers(module: str) -> str:
    """Return `layers.*.conv` for `layers.12.conv`."""
    return re.sub(r"\d+", "*", module)
