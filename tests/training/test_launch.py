"""What a dry run may do. Most of these scripts import no torch, and so never reach a verdict."""

import json
import os
import platform
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from fixtures.builders.trainers import snapshot
from probes import InputError, guard, trainer
from probes.training.launch import seccomp
from probes.training.launch.commands import whose_config
from probes.training.launch.programs import refusal

ROOT = Path(__file__).parents[2]
needs_the_kernel = pytest.mark.skipif(not seccomp.is_supported(), reason="needs Linux 5.9")
with_and_without_the_kernel = pytest.mark.parametrize("kernel", [True, False])


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    (folder / "run/checkpoint-5").mkdir(parents=True)
    (folder / "run/checkpoint-5/weights").write_text("precious")
    (folder / "run/log.txt").write_text("earlier\n")
    (folder / "link.txt").symlink_to("run/log.txt")
    monkeypatch.chdir(folder)
    return folder


def as_in_a_strict_container():
    """Take the seccomp call away from this thread, and from the processes that it starts."""
    if seccomp.is_supported():
        os.close(seccomp.install_filter(held=[], absent=[seccomp._MACHINES[platform.machine()][1]]))


@pytest.fixture
def dry_run(project, capsys):
    def run(script, *words, kernel=True):
        (project / "train.py").write_text("import os, pathlib, shutil, subprocess, sys\n" + textwrap.dedent(script))
        before = snapshot(project)
        argv = ["--out", str(project.parent / "out"), "--json", "--no-figures", *(words or ["train.py"])]
        with ThreadPoolExecutor(initializer=None if kernel else as_in_a_strict_container) as thread:
            status = thread.submit(trainer.main, argv).result()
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
    "pathlib": "log = pathlib.Path('run/log.txt'); log.write_text('new'); assert log.stat().st_size == 3\n"
    "log.unlink(); assert not log.exists() and not [*log.parent.glob('*.txt')] and log not in log.parent.iterdir()",
    "link again": "os.remove('link.txt'); os.symlink('run/log.txt', 'link.txt'); assert open('link.txt').read()",
    "map": "import mmap; f = open('run/log.txt', 'r+b'); mmap.mmap(f.fileno(), 0)[:1] = b'E'\n"
    "assert open('link.txt').read() == 'Earlier\\n'",
    "in a cache": "os.environ['HF_DATASETS_CACHE'] = 'run'; open('run/log.txt', 'w'); shutil.rmtree('run')",
    "in a child": "subprocess.run([sys.executable, '-c', 'import os; os.remove(\"run/log.txt\")'], env={}, check=True)",
}


@with_and_without_the_kernel
@pytest.mark.parametrize("change", CHANGES)
def test_a_script_runs_on_and_changes_no_file(dry_run, change, kernel):
    status, _, err = dry_run(f"{CHANGES[change]}\nprint('ran to its end')", kernel=kernel)
    assert status == 2 and "ran to its end" in err, err
    assert ("other native code can change them" in err) == (not kernel or not seccomp.is_supported())


@with_and_without_the_kernel
def test_native_writers_change_no_file_and_leave_none(dry_run, project, kernel):
    for name in ("old.parquet", "old.arrow", "old.csv", "shards/old.parquet", "vocab.json"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("precious")
    with sqlite3.connect(project / "old.db") as database:
        database.execute("create table runs as select 1 as x")
    script = """
        import sqlite3, tokenizers, pyarrow as pa, pyarrow.csv, pyarrow.dataset as ds, pyarrow.parquet as pq
        table = pa.table({"x": [7]})
        for name in ("old", "new"):
            with pq.ParquetWriter(f"{name}.parquet", table.schema) as writer:
                writer.write_table(table)
            with pa.OSFile(f"{name}.arrow", "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
                assert isinstance(sink, pa.OSFile)
                writer.write_table(table)
            pyarrow.csv.write_csv(table, f"{name}.csv")
            with sqlite3.connect(f"{name}.db") as database:
                database.execute("create table if not exists runs as select 1 as x")
                database.execute("insert into runs values (2)")
            assert sqlite3.connect(f"{name}.db").execute("select sum(x) from runs").fetchone() == (3,)
            assert pq.read_table(f"{name}.parquet") == table
            assert pa.ipc.open_stream(pa.memory_map(f"{name}.arrow")).read_all() == table
        ds.write_dataset(table, "more/shards", format="parquet")
        print("wrote the files")
        ds.write_dataset(table, "shards", format="parquet", existing_data_behavior="delete_matching")
        tokenizers.models.BPE().save(".")
        print("filled the folders")
    """
    _, _, err = dry_run(script, kernel=kernel)
    assert "wrote the files" in err, err
    if kernel and seccomp.is_supported():
        assert "filled the folders" in err, err
    else:
        assert "shards/old.parquet, and probes changes none of your files. Move or delete it" in err


@needs_the_kernel
def test_the_kernel_follows_any_native_code_in_any_thread(dry_run):
    script = """
        import ctypes
        from concurrent.futures import ThreadPoolExecutor
        c = ctypes.CDLL(None)

        def read(name):
            buffer = ctypes.create_string_buffer(20)
            c.read(c.open(name, os.O_RDONLY), buffer, 20)
            return buffer.value

        def work():
            assert c.write(c.open(b"link.txt", os.O_RDWR), b"E", 1) == 1 and read(b"run/log.txt") == b"Earlier\\n"
            assert c.write(c.creat(b"draft", 0o600), b"new", 3) == 3 and c.rename(b"draft", b"run/log.txt") == 0
            assert c.truncate(b"run/log.txt", 2) == 0 and read(b"link.txt") == b"ne"
            assert c.utime(b"train.py", None) == 0 and c.mkdir(b"a", 0o700) == 0 and c.creat(b"a/b", 0o600) > 0
            assert c.unlink(b"run/checkpoint-5/weights") == 0 and c.open(b"run/checkpoint-5/weights", 0) == -1
            print("ran to its end", file=open("/dev/stdout", "w"))

        ThreadPoolExecutor().submit(work).result()
    """
    assert "ran to its end\n" in dry_run(script)[2]


@with_and_without_the_kernel
def test_a_refused_change_cannot_be_swallowed(dry_run, project, kernel):
    script = """
        os.remove("link.txt")
        try:
            os.symlink("train.py", "link.txt")
        except OSError:
            pass
        print("went on")
    """
    status, _, err = dry_run(script, kernel=kernel)
    assert status == 2 and "went on" not in err
    assert f"in place of {project / 'link.txt'}" in err and "Move or delete it yourself" in err


def test_without_the_kernel_what_python_cannot_divert_is_refused(dry_run):
    status, _, err = dry_run("import io; io.FileIO('run/log.txt', 'w')", kernel=False)
    assert status == 2 and "run/log.txt in a way that cannot be diverted" in err


def test_a_download_stays_in_its_cache(project, tmp_path, capsys):
    (project / "train.py").write_text("import os; os.environ['HF_HUB_CACHE'] = 'run'; open('run/model', 'w')")
    assert trainer.main(["--out", str(tmp_path / "out"), "train.py"]) == 2
    assert (project / "run/model").exists()


@pytest.mark.slow
@with_and_without_the_kernel
def test_a_second_run_is_judged_on_the_data_that_it_prepares(dry_run, project, model_folder, kernel):
    import datasets

    datasets.Dataset.from_dict({"input_ids": [[5] * 3] * 8}).save_to_disk(project / "prepared", num_shards=2)
    (project / "args.json").write_text("{}")
    script = f"""
        import datasets, transformers as t
        pathlib.Path("args.json").write_text("{{}}")
        shutil.rmtree("prepared")
        rows = [[*range(60, 60 + length)] for length in range(7, 15)]
        datasets.Dataset.from_dict(dict(input_ids=rows)).save_to_disk("prepared")
        model = t.AutoModelForCausalLM.from_pretrained({model_folder!r}, use_cache=False)
        args = t.TrainingArguments("run", per_device_train_batch_size=2)
        t.Trainer(model, args, t.DataCollatorWithFlattening(), datasets.load_from_disk("prepared")).train()
    """
    status, out, err = dry_run(script, kernel=kernel)
    assert status == 0, err
    (result,) = json.loads(out)["results"]
    assert min(result["measures"]["lengths"][0]) >= 7
    doubts = [entry["part"] for entry in result["measures"]["coverage"] if "native code" in entry["part"]]
    assert len(doubts) == (not kernel or not seccomp.is_supported()) and "args.json" not in str(doubts)


@pytest.mark.parametrize(
    "script, message",
    [
        ("os.system('rm -r run')", "`rm` is no Python program"),
        ("subprocess.run('echo new > run/log.txt', shell=True)", "redirection"),
        ("os.execv(sys.executable, ['python', '-I', '-c', 'import os; os.remove(\"link.txt\")'])", "under -I"),
        ("os._exit(0)", "without calling Trainer.train"),
        ("os.kill(os.getpid(), 9)", "killed"),
    ],
)
def test_what_cannot_be_followed_is_stopped_with_a_reason(dry_run, script, message):
    status, out, err = dry_run(script)
    assert status == json.loads(out)["status"] == 2 and message in err.splitlines()[-1] and "Traceback" not in err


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


def test_a_shell_script_is_not_started(dry_run, project):
    (project / "train.sh").write_text("rm -r run")
    status, _, err = dry_run("", "train.sh")
    assert status == 2 and "`bash train.sh` is no Python program" in err


@pytest.mark.parametrize(
    "name, allowed",
    [
        ("ptxas-blackwell", True),
        ("x86_64-conda-linux-gnu-gcc-13.2", True),
        ("ld.lld", True),
        ("triton/bin/a-later-tool", True),
        ("a-later-tool", False),
        ("gcc-then-train.sh", False),
    ],
)
def test_compilers_may_run(tmp_path, monkeypatch, name, allowed):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__path__=[str(tmp_path / "triton")]))
    program = tmp_path / name
    program.parent.mkdir(parents=True, exist_ok=True)
    program.touch(0o755)
    assert (refusal([str(program), "--version"]) is None) == allowed


@pytest.mark.parametrize("command", [trainer, guard])
def test_windows_is_refused(project, monkeypatch, capsys, command):
    (project / "train.py").touch()
    monkeypatch.setattr("probes.training.launch.commands.sys", SimpleNamespace(platform="win32"))
    assert command.main(["train.py"]) == 2
    assert "on Windows" in capsys.readouterr().err


def test_only_reading_reaches_the_hub(dry_run):
    script = """
        import huggingface_hub as hub, huggingface_hub.hf_api

        class Reached(BaseException):
            pass

        def reached(*args, **kwargs):
            raise Reached

        hub.HfApi._build_hf_headers = reached
        hub.restart_space("me/mine")
        hub.HfApi().merge_pull_request("me/mine", 1)
        hub.HfApi().upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id="me/mine")
        try:
            hub.model_info("me/mine")
        except Reached:
            print("only read")
    """
    assert "only read\n" in dry_run(script)[2]


def started(project, tmp_path):
    """The command, in a session of its own, as from a terminal."""
    (tmp_path / "temp").mkdir(exist_ok=True)
    return psutil.Popen(
        [sys.executable, "-m", "probes.trainer", "--out", tmp_path / "out", "train.py"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path / "temp")},
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)],
    )


def line_with(word, command):
    return next(line for line in command.stderr if word in line)


@pytest.mark.parametrize("names", ["SIGTERM", "SIGHUP", "SIGINT SIGINT", "SIGKILL"])
def test_nothing_outlives_an_interrupted_command(project, tmp_path, names):
    child = "import os, time; open('new', 'w'); print('pid', os.getpid()); time.sleep(600)"
    script = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {child!r}], start_new_session=True)"
    (project / "train.py").write_text(script)
    with started(project, tmp_path) as command:
        orphan = psutil.Process(int(line_with("pid", command).split()[-1]))
        (supervisor,) = command.children()
        for name in names.split():
            os.killpg(command.pid, signal.Signals[name])
        assert command.wait(60) == (-9 if names == "SIGKILL" else 130)
    while names == "SIGKILL" and is_alive(supervisor):
        time.sleep(0.05)
    assert not is_alive(orphan)
    assert not (project / "new").exists() and not list((tmp_path / "temp").iterdir())


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_two_checks_in_one_folder_take_turns(project, tmp_path):
    (project / "train.py").write_text("import os; os.mkdir('prepared'); print('prepared'); input(); print('done')")
    with started(project, tmp_path) as first:
        line_with("prepared", first)
        with started(project, tmp_path) as second:
            line_with("waiting for another check", second)
            assert "done" in first.communicate("\n")[1]
            assert "done" in second.communicate("\n")[1]
    assert not (project / "prepared").exists()


@pytest.mark.slow
def test_a_loop_of_ones_own_neither_trains_nor_saves(dry_run):
    script = """
        import torch
        weight = torch.ones(2, requires_grad=True)
        torch.save(weight, "run/checkpoint-5/weights")
        torch.save(weight, "new.pt")
        weight.sum().backward()
        torch.optim.SGD([weight]).step()
        print("trained")
    """
    status, out, err = dry_run(script)
    assert status == 3 and "probes.check_step" in out and "trained\n" not in err


@pytest.mark.slow
def test_a_module_is_followed_through_a_subprocess_an_exec_and_torchrun(dry_run, project, model_folder):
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
    status, out, err = dry_run(script, "--source", "texts.jsonl", "--quick", "-m", "train", "--first")
    assert status == 1 and "went on" not in err, err
    (result,) = json.loads(out)["results"]
    assert (result["verdict"], result["measures"]["examples"]) == ("leaks", 2)
    assert [(each["phase"], each["files"]) for each in json.loads(out)["environment"]["read"]] == [
        ("train", ["texts.jsonl"])
    ]


@pytest.mark.slow
def test_the_guard_launcher_stops_a_real_run(project, model_folder):
    argv = [sys.executable, "-m", "probes.guard", "--quick", ROOT / "fixtures/workers/train.py", model_folder, "run"]
    done = subprocess.run([*argv, "--strategy", "wrapped", "--cpu"], capture_output=True, text=True)
    assert done.returncode == 1 and "Stopped before the first update" in done.stderr
    assert json.loads((project / "run/probes/report.json").read_text())["results"][0]["verdict"] == "leaks"


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_the_guard_launcher_lets_a_sound_run_on_two_processes_train(project, model_folder):
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script = [ROOT / "fixtures/workers/train.py", model_folder, "trained", "--cpu"]
    done = subprocess.run(
        [sys.executable, "-m", "probes.guard", *torchrun, *script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "probes, train: isolated" in done.stdout + done.stderr
    assert (project / "trained/model.safetensors").exists()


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
def test_bad_usage(dry_run, project, words, message):
    (project / "axolotl.yaml").write_text("base_model: m")
    status, _, err = dry_run("", *words)
    assert status == 2 and message in err
