"""Two gloo processes on loopback."""

import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def test_two_ranks_agree_with_one_process(tmp_path):
    ranks_running = torch.multiprocessing.spawn(ranks.main, (tmp_path / "store",), 2, join=False)
    while not ranks_running.join():
        pass
    assert [process.exitcode for process in ranks_running.processes] == [0, 0]


def test_the_example_runs_under_torchrun():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [str(ROOT / "examples" / "sharded.py"), "--rows=100"]
    result = subprocess.run([*launch, *local, *script], capture_output=True, text=True, timeout=120)
    assert "200 rows on 2 ranks; selected [0, 1, 2" in result.stdout, result.stderr
