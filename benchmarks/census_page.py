"""Write the table of docs/census.md from a census: python -m benchmarks.census_page probes-report/census"""

import re
import sys
from pathlib import Path

import probes
from probes.layout.mode_names import ALL_MODES, MODES
from probes.report.census_summary import census_summary, repairs_by_type, results_by_type
from probes.report.verdict_summary import has_images

PAGE = Path(__file__).parents[1] / "docs/census.md"
MARKER = "<!-- The rest is written by `python -m benchmarks.census_page`. -->\n"
LETTERS = {"isolated": "I", "leaks": "L", "differs": "D", "unsupported": "U", "inconclusive": "?"}
COLUMNS = ["Model type", "Images", *ALL_MODES, "Remedy", "Where"]


def rows_of(record):
    """Return a row for each model type, as a dict by column."""
    types = results_by_type(record)
    repairs = repairs_by_type(types)
    remarks = {row[0]: row[-1] for row in census_summary(record).rows}
    rows = []
    for model_type, results in types.items():
        images = ""
        if model_type in record["environment"]["image_text_types"]:
            judged = [result for result in results.values() if LETTERS[result.verdict] in "ILD"]
            images = "yes" if any(has_images(result) for result in judged) else "no"
        verdict, remedy = repairs[model_type]
        if remedy not in ("", "none found") and verdict != "isolated":
            remedy += f" ({LETTERS[verdict]})"
        mode, _, modules = remarks[model_type].partition(": ")
        where = f"{mode}: `{modules}`" if mode in ALL_MODES else re.split(r"[.:|\n]", remarks[model_type])[0]
        letters = [LETTERS[results[mode].verdict] for mode in ALL_MODES]
        rows.append(dict(zip(COLUMNS, [model_type, images, *letters, remedy, where], strict=True)))
    return rows


def rows_in(text):
    """Read the rows back from what `table` wrote."""
    lines = [line for line in text.splitlines() if line.startswith("| ")][1:]
    return [dict(zip(COLUMNS, [cell.strip() for cell in line.split("|")[1:-1]], strict=True)) for line in lines]


def table(rows):
    """Return the totals, the legend and the rows."""
    judged = sum(any(row[mode] in "ILD" for mode in MODES) for row in rows)
    packable = sum(any(row[mode] == "I" for mode in MODES) for row in rows)
    leaking = sum(row["position-ids"] == "L" for row in rows)
    repaired = sum(row["Remedy"].isalpha() for row in rows)
    image_text = [row["Images"] for row in rows if row["Images"]]
    trees = [row["tree"] for row in rows]
    numbers = [str(number) for number, _ in enumerate(ALL_MODES, 1)]
    modes = ", ".join(f"{number} `{mode}`" for number, mode in zip(numbers, ALL_MODES, strict=True))
    lines = [
        "",
        f"- {judged} of {len(rows)} model types get a verdict on a flat pack, and {packable} have an isolated mode.",
        f"- {leaking} leak under `position-ids`. After `probes.isolate`, {repaired} are isolated under it.",
        f"- {image_text.count('yes')} of the {len(image_text)} image-text types were tested with images in the pack.",
        f"- On a tree, {trees.count('I')} are isolated, {trees.count('D')} differ and {trees.count('L')} leak.",
        "",
        f"I is isolated, L leaks, D differs, U unsupported and ? inconclusive. The columns are the modes: {modes}.",
        "",
        _line([*COLUMNS[:2], *numbers, *COLUMNS[-2:]]),
        "|" + "---|" * len(COLUMNS),
        *(_line(row.values()) for row in rows),
    ]
    return "\n".join(lines) + "\n"


def _line(cells):
    return f"| {' | '.join(cells)} |"


def main(path):
    rows = rows_of(probes.read_record(path))
    introduction, _, _ = PAGE.read_text().partition(MARKER)
    PAGE.write_text(introduction + MARKER + table(rows))


if __name__ == "__main__":
    main(sys.argv[1])
