"""What a rehearsal may do. Most of these scripts import no torch, and so never reach a verdict."""

import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from fixtures.trainers import snapshot
from probes import InputError, trainer
from probes.training.launch.commands import whose_config
from probes.training.launch.programs import refusal

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "run/checkpoint-5").mkdir(parents=True)
    (folder / "run/checkpoint-5/weights").write_text("precious")
    (folder / "run/log.txt").write_text("earlier\n")
    (folder / "link.txt").symlink_to("run/log.txt")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def rehearse(project, capsys):
    def run(script, *words):
        (project / "train.py").write_text("import os, pathlib, shutil, subprocess, sys\n" + textwrap.dedent(script))
        before = snapshot(project)
        status = trainer.main(
            ["--out", str(project.parent / "out"), "--json", "--no-figures", *(words or ["train.py"])]
        )
        assert snapshot(project) == before
        return status, *capsys.readouterr()

    return run


CHANGES = {
    "overwrite": "open('run/log.txt', 'w').write('new'); assert open('run/log.txt').read() == 'new'",
    "append": "open('link.txt', 'a').write('new'); assert pathlib.Path('run/log.txt').read_text() == 'earlier\\nnew'",
    "delete": "os.remove('run/log.txt'); pathlib.Path('link.txt').unlink()",
    "start afresh": "shutil.rmtree('run'); os.makedirs('run'); open('run/log.txt', 'a').write('new')",
    "replace": "open('draft', 'w').write('new'); os.replace('draft', 'run/log.txt')",
    "move away": "os.rename('run/log.txt', 'old.txt'); shutil.move('run', 'backup')",
    "copy over": "shutil.copy2('train.py', 'run/log.txt'); shutil.copytree('run', 'a/b')",
    "make": "os.makedirs('a/b'); pathlib.Path('a/b/c').touch(); os.rename('a', 'run/z'); os.symlink('z', 'run/y')",
    "touch": "pathlib.Path('run/log.txt').touch(); os.truncate('run/log.txt', 0)",
    "log": "import logging; logging.basicConfig(filename='run/log.txt', filemode='w'); logging.error('new')",
    "rebuild": "shutil.rmtree('run'); assert not os.path.exists('run/log.txt') and 'run' not in os.listdir()",
    "rebuild in part": "shutil.rmtree('run'); os.makedirs('run/checkpoint-5'); assert not list(os.walk('run'))[1][2]",
    "swap in": "os.mkdir('new'); open('new/log.txt', 'w').write('new'); shutil.rmtree('run'); os.rename('new', 'run')\n"
    "assert os.listdir('run') == ['log.txt'] and open('run/log.txt').read() == 'new'",
    "delete, then a child": "os.remove('run/log.txt')\n"
    "subprocess.run([sys.executable, '-c', 'import os; assert not os.path.exists(\"run/log.txt\")'], check=True)",
    "hard link": "os.link('run/log.txt', 'twin'); open('twin', 'w').write('new')",
    "folder mode": "os.chmod('run', 0o700); assert os.stat('run').st_mode & 0o077",
    "beside a cache": "os.environ['HF_HOME'] = 'run'; open('run/log.txt', 'w'); shutil.rmtree('run/checkpoint-5')",
    "parquet": "import pandas as p; p.DataFrame({'a': [7]}).to_parquet('run/log.txt')\n"
    "assert p.read_parquet('run/log.txt').a[0] == 7; p.DataFrame().to_parquet('new')",
    "in a child": "subprocess.run([sys.executable, '-c', 'import os; os.remove(\"run/log.txt\")'], env={}, check=True)",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_script_runs_on_and_changes_no_file(rehearse, change):
    status, _, err = rehearse(f"{CHANGES[change]}\nprint('ran to its end')")
    assert status == 2 and "ran to its end" in err, err


@pytest.mark.parametrize(
    "script, message",
    [
        ("os.system('rm -r run')", "`rm` is no Python program"),
        ("subprocess.run('echo new > run/log.txt', shell=True)", "redirection"),
        ("os.execv(sys.executable, ['python', '-I', '-c', 'import os; os.remove(\"link.txt\")'])", "under -I"),
        ("import io; io.FileIO('run/log.txt', 'w')", "changes none of your files"),
        ("os._exit(0)", "without calling Trainer.train"),
        ("os.kill(os.getpid(), 9)", "killed"),
    ],
)
def test_what_cannot_be_followed_is_stopped_with_a_reason(rehearse, script, message):
    status, out, err = rehearse(script)
    assert (status, out) == (2, "") and message in err.splitlines()[-1] and "Traceback" not in err


@pytest.mark.parametrize(
    "line, allowed",
    [
        ("nvidia-smi -L 2>/dev/null | head -1", True),
        ("cd src && CUDA_VISIBLE_DEVICES=0 python -u train.py --name 'a; rm b' 2>&1", True),
        ("git rev-parse HEAD", True),
        ("git push", False),
        ("python a.py; rm -r b", False),
        ("PYTHONPATH=src python train.py", False),
        ("env -i python train.py", False),
        ("python -uS train.py", False),
        ("python -W ignore -I train.py", False),
        ("python train.py -S", True),
        ("bash train.sh", False),
        ("$RUN train.py", False),
        ("echo 'unclosed", False),
    ],
)
def test_shell_lines(line, allowed):
    assert (refusal(["/bin/sh", "-c", line]) is None) == allowed


def test_a_shell_script_is_not_started(rehearse, project):
    (project / "train.sh").write_text("rm -r run")
    status, _, err = rehearse("", "train.sh")
    assert status == 2 and "`bash train.sh` is no Python program" in err


def test_no_process_outlives_an_interrupted_command(project, tmp_path):
    child = "import os, time; open('new', 'w'); print('pid', os.getpid()); time.sleep(600)"
    (project / "train.py").write_text(f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {child!r}])")
    argv = [sys.executable, "-m", "probes.trainer", "--out", tmp_path / "out", "train.py"]
    with psutil.Popen(argv, stderr=subprocess.PIPE, text=True) as command:
        orphan = psutil.Process(int(next(line for line in command.stderr if "pid" in line).split()[-1]))
        time.sleep(0.3)
        command.terminate()
        assert command.wait(20) == 130
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
    assert not (project / "new").exists()


def test_a_loop_of_ones_own_neither_trains_nor_saves(rehearse):
    script = """
        import torch
        weight = torch.ones(2, requires_grad=True)
        torch.save(weight, "run/checkpoint-5/weights")
        torch.save(weight, "new.pt")
        weight.sum().backward()
        torch.optim.SGD([weight]).step()
        print("trained")
    """
    status, _, err = rehearse(script)
    assert status == 2 and "probes.capture" in err and "trained\n" not in err


@pytest.mark.slow
def test_a_module_is_followed_through_a_subprocess_an_exec_and_torchrun(rehearse, project, model_folder):
    (project / "texts.jsonl").write_text("".join(json.dumps({"Text": f"number {n}"}) + "\n" for n in range(12)))
    (project / "worker.py").write_text(
        textwrap.dedent(f"""
        import shutil, transformers as t
        model = t.AutoModelForCausalLM.from_pretrained({model_folder!r})
        tokenizer = t.AutoTokenizer.from_pretrained({model_folder!r})
        for each in (model, tokenizer):
            each.save_pretrained("run/checkpoint-5")
            each.push_to_hub("me/mine")

        class Tidy(t.TrainerCallback):
            def on_train_begin(self, args, *_, **__):
                shutil.rmtree(args.output_dir)

        rows = [dict(input_ids=tokenizer(f"number {{n}}number {{n + 1}}")["input_ids"]) for n in range(0, 12, 2)]
        args = t.TrainingArguments("run", per_device_train_batch_size=1, report_to="wandb", push_to_hub=True)
        collator = t.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = t.Trainer(model, args, collator, rows, processing_class=tokenizer, callbacks=[Tidy])
        trainer.train(resume_from_checkpoint=True)
        """)
    )
    script = """
        if sys.argv[1:] == ["--first"]:
            os.environ["PYTHONPATH"] = "elsewhere"
            subprocess.run([sys.executable, "train.py"])
            print("went on to publish")
        os.execvpe("torchrun", ["torchrun", "--standalone", "--local-addr=127.0.0.1", "worker.py"], {**os.environ})
    """
    status, out, err = rehearse(script, "--source", "texts.jsonl", "--quick", "-m", "train", "--first")
    assert status == 1 and "went on" not in err, err
    (result,) = json.loads(out)["results"]
    assert (result["verdict"], result["measures"]["examples"]) == ("leaks", 2)
    assert [(each["phase"], each["files"]) for each in json.loads(out)["environment"]["read"]] == [
        ("train", ["texts.jsonl"])
    ]


@pytest.mark.slow
def test_the_guard_launcher_stops_a_real_run(project, model_folder):
    argv = [sys.executable, "-m", "probes.guard", "--quick", ROOT / "fixtures/train.py", model_folder, "run"]
    done = subprocess.run([*argv, "--strategy", "wrapped", "--cpu"], capture_output=True, text=True)
    assert done.returncode == 1 and "Stopped before the first update" in done.stderr
    assert json.loads((project / "run/probes/report.json").read_text())["results"][0]["verdict"] == "leaks"


@pytest.mark.parametrize(
    "text, owner",
    [
        ("model_name_or_path: m\ndataset_name: d", "TRL"),
        ("model_name_or_path: m\ndatasets: [{path: d}]", "TRL"),
        ("\ufeff### model\r\nmodel_name_or_path: m\r\ndataset: d\r\n", "LLaMA-Factory"),
        ("model: m\ndataset: [d]\ntemplate: t", "ms-swift"),
        ("base_model: m\ndatasets: [{path: d}]", "Axolotl"),
    ],
)
def test_whose_config_it_is(tmp_path, text, owner):
    (tmp_path / "c.yaml").write_text(text)
    assert owner == whose_config(str(tmp_path / "c.yaml")).NAME


@pytest.mark.parametrize(
    "text, message",
    [("", "holds no settings"), ("a: [", "Cannot read"), ("model: {_component_: x}\ndataset: {}", "Cannot tell")],
)
def test_a_config_that_is_nobodys(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        whose_config(str(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    "words, message",
    [
        (["--config", "axolotl.yaml"], "Axolotl, which is not installed"),
        (["axolotl.yaml"], "--config"),
        (["--source", "gone.jsonl", "train.py"], "no file gone.jsonl"),
        (["no-such-trainer", "train"], "no program of that name"),
        (["-m"], "name of a module"),
    ],
)
def test_bad_usage(rehearse, project, words, message):
    (project / "axolotl.yaml").write_text("base_model: m")
    status, _, err = rehearse("", *words)
    assert status == 2 and message in err
