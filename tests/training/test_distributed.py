"""Two real processes on gloo, over loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}",
    # Accelerate starts several CPU processes only through MPI, so this borrows its GPU launcher.
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}",
}


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_ranks(launcher, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        command = LAUNCHERS[launcher].format(port=free.getsockname()[1]).split()
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    argv = [sys.executable, "-m", *command, "-m", "fixtures.ranks", tmp_path]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    for rank in range(2):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        for kind in ("ddp", "fsdp"):
            assert seen[kind]["verdicts"] == ["isolated"] * 4
            assert "weights" in seen[kind]["plain"]
            assert seen[kind]["plain"] == seen[kind]["checked"] == seen[kind]["guarded"]
            assert seen[kind]["leak"] == {"stopped": 0, "rank": 1}
            assert len(list((tmp_path / kind).rglob("report.json"))) == 1
        assert "INCONCLUSIVE" in seen["fsdp1"] and "FSDP1" in seen["fsdp1"]
