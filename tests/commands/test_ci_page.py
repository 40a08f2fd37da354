"""The CI commands of docs/reports.md, as they stand there, in a project that is sound and then starts to leak."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fixtures.workers.manual import blocks

ROOT = Path(__file__).parents[2]
SCRIPT = """
import transformers
from fixtures.builders.trainers import token_data

model = transformers.AutoModelForCausalLM.from_pretrained({folder!r})
arguments = transformers.TrainingArguments("run", per_device_train_batch_size=3, use_cache=False)
collator = transformers.DataCollatorWithFlattening(return_position_ids={is_sound})
transformers.Trainer(model, arguments, collator, token_data(6)).train()
"""


@pytest.fixture
def shell(tmp_path):
    """Runs a step as GitHub does. In place of the installation, `probes` is made from pyproject.toml's entry point."""
    module, function = re.search(
        r'\[project.scripts]\nprobes = "(.+):(.+)"', (ROOT / "pyproject.toml").read_text()
    ).groups()
    program = tmp_path / "bin/probes"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n")
    program.chmod(0o755)
    variables = {
        "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "GITHUB_STEP_SUMMARY": str(tmp_path / "shown.md"),
    }

    def run(line):
        options = {"cwd": tmp_path, "env": os.environ | variables, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-e", "-c", line], timeout=300, **options)

    return run


@pytest.mark.long
def test_the_workflow_passes_a_sound_script_and_fails_one_that_leaks(shell, tmp_path, model_folder):
    page = dict(blocks(ROOT / "docs/reports.md")[:2])
    steps = yaml.safe_load(page["yaml"])["jobs"]["packing"]["steps"]
    lines = [step["run"] for step in steps if "run" in step and step["name"] != "Install"]
    (tmp_path / "train.py").write_text(SCRIPT.format(folder=model_folder, is_sound=True))
    for line in (page["sh"], *lines):
        done = shell(line)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / steps[-1]["with"]["path"] / "report.html").exists()

    (tmp_path / "train.py").write_text(SCRIPT.format(folder=model_folder, is_sound=False))
    check, compare, summary = map(shell, lines)
    assert (check.returncode, compare.returncode, summary.returncode) == (1, 1, 0), check.stderr
    assert "isolated -> leaks" in compare.stdout
    assert "probes trainer --tiny --out report train.py" in (tmp_path / "shown.md").read_text()
