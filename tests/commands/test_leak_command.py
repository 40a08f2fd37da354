import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from probes import leak
from probes.cli.commands import COMMANDS
from probes.report import files

CHAT = "fixtures/chat/train.jsonl"


@pytest.fixture
def run(tmp_path, capsys):
    def run(*argv):
        status = leak.main([*map(str, argv), *([] if "--out" in argv else ["--out", str(tmp_path / "out")])])
        return status, *capsys.readouterr()

    return run


def test_survey_writes_the_record_and_the_figures(run, model_folder, tmp_path):
    status, out, err = run(model_folder)
    record = json.loads((tmp_path / "out/report.json").read_text())
    assert (status, record["schema"], len(record["results"])) == (0, 1, 9)
    assert {"versions", "revision", "backend", "dtype", "device", "seed", "layout"} <= set(record["environment"])
    (advice,) = (line for line in out.splitlines() if line.startswith("Use packing=True"))
    assert "no attention_mask" in advice and "use_cache=False" in advice
    assert "DataCollatorWithFlattening()" in out.splitlines()[-1] and "9 of 9" in err
    told = [line.split()[-2:] for line in err.splitlines() if line.endswith(("leaks", "isolated"))]
    assert sorted(told) == sorted([result["name"], result["verdict"]] for result in record["results"])
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written - {".gitignore"} == {
        "report.json",
        "report.html",
        "summary.md",
        "leak.png",
        "attention.png",
        "tokens.png",
    }
    assert "python -m probes.leak" in (tmp_path / "out/summary.md").read_text()


@pytest.mark.parametrize(
    "argv, status",
    [
        ("llama --mode varlen", 0),
        ("llama --strict", 0),
        ("llama --strict --quick", 3),
        ("llama --mode varlen --mode naive", 1),
        ("gpt2 --mode block-mask-only", 1),
        ("bloom --mode block-mask", 3),
        ("bloom --mode block-mask --mode naive", 1),
        pytest.param("mamba", 1, marks=pytest.mark.slow),
        ("llama --attn flash_attention_2 --mode position-ids-cached --dtype bfloat16", 0),
        ("llama --mode position-ids --length 3000 --examples 40 --quick", 0),
    ],
)
@pytest.mark.sampled(3, rest="long")
def test_exit_status_and_json(run, argv, status):
    found, out, _ = run(*argv.split(), "--tiny", "--json", "--no-figures")
    printed = json.loads(out)
    assert found == printed["status"] == status and printed["environment"]["tiny"]


@pytest.mark.parametrize("flags", [[], ["--tiny"], ["--device", "auto"]])
@pytest.mark.sampled(3)
def test_real_data(run, model_folder, flags):
    status, out, _ = run(model_folder, "--data", CHAT, "--examples", 5, "--mode", "position-ids", "--json", *flags)
    record = json.loads(out)
    assert status == 0 and len(record["environment"]["layout"][0]) == 5
    assert CHAT in json.dumps(record["environment"]["read"])
    saved = json.loads(Path(record["report"]).read_text())
    assert "".join(saved["evidence"]["position-ids"]["tokens"]).startswith("<user>Name a fruit")


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--data", "missing.jsonl"], "no file"),
        (["--data", "{empty}"], "holds no examples"),
        (["--data", "{one}"], "only one example"),
        (["--length", "1100"], "1,100 tokens is past the model's context of 1,024"),
        (["--length", "2000000"], "past the limit"),
        (["--examples", "40000"], "Lower --examples"),
        (["--length", "10", "--examples", "9"], "do not fit"),
        (["--device", "cuda:99"], "not available"),
        (["--out", "{one}/report"], "Cannot write"),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(run, model_folder, tmp_path, flags, message):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.json").write_text("earlier")
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "one.jsonl").write_text('{"text": "alone"}\n')
    names = {name: tmp_path / f"{name}.jsonl" for name in ("empty", "one")}
    status, out, err = run(model_folder, *(flag.format(**names) for flag in flags))
    assert (status, out) == (2, "") and message in err.splitlines()[-1]
    assert (tmp_path / "out/report.json").read_text() == "earlier"


def test_a_failure_while_writing_leaves_the_earlier_report_whole(run, tmp_path, monkeypatch):
    run("llama", "--tiny", "--mode", "naive")
    earlier = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    write = Path.write_bytes

    def disk_full(path, content):
        if path.name == "report.json":
            raise OSError(28, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patched:
        patched.setattr(files.Path, "write_bytes", disk_full)
        assert run("llama", "--tiny", "--mode", "varlen")[0] == 2
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == earlier
    run("llama", "--tiny", "--mode", "varlen")
    assert not (tmp_path / "out/tokens.png").exists()


def test_a_terminal_gets_the_verdicts_under_a_bar(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("probes.report.progress._is_terminal", lambda: True)
    _, out, err = run("llama", "--tiny", "--json", "--no-figures", "--mode", "varlen", "--mode", "naive")
    assert err.index("━") < err.index("isolated") < err.index("leaks")
    assert len(json.loads(out)["results"]) == 2


def test_remote_code_runs_only_on_request(run, tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    status, _, err = run(tmp_path)
    assert status == 2 and "--trust-remote-code" in err and not (tmp_path / "ran").exists()


def python(*argv, **options):
    return subprocess.run([sys.executable, *argv], capture_output=True, text=True, timeout=200, **options)


@pytest.fixture
def hub():
    """A stand-in for the Hub on loopback, which knows one gated model and no other."""
    from http.server import BaseHTTPRequestHandler, HTTPServer
    from threading import Thread

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            gated = "gated" in self.path
            self.send_response(401 if gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    server = HTTPServer(("127.0.0.1", 0), Handler)
    Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


@pytest.mark.parametrize(
    "name, offline, message",
    [
        ("a/gated", "0", "hf auth login"),
        pytest.param("a/unknown", "0", "no such", marks=pytest.mark.slow),
        pytest.param("a/b", "1", "cannot be reached", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_models_that_cannot_be_fetched(hub, tmp_path, name, offline, message):
    env = os.environ | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline, "NO_PROXY": "*"}
    done = python("-m", "probes.leak", name, "--out", tmp_path, env=env)
    assert done.returncode == 2 and message in done.stderr.splitlines()[-1].split(":", 2)[2]
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="uses Linux's cap on CPU memory")
def test_a_row_past_the_memory_at_hand_is_refused(tmp_path):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))

    argv = ["llama", "--tiny", "--attn", "eager", "--length", "16384", "--out", tmp_path]
    done = python("-m", "probes.leak", *argv, preexec_fn=cap)
    assert done.returncode == 2 and "Lower --length, or use --attn sdpa" in done.stderr


@pytest.mark.parametrize("command", ["", *(f".{name}" for name in COMMANDS)])
def test_help_does_not_wait_for_torch(command):
    done = python("-X", "importtime", "-m", f"probes{command}", "--help")
    assert done.returncode == 0 and "usage" in done.stdout and "torch" not in done.stderr
