"""Parameter servers for the tests whose workers are threads of pytest."""

import faulthandler
import os
import subprocess
import sys
from pathlib import Path

import pytest

DEADLINE_SECONDS = 240


class Servers:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.processes, self.addresses, self.flags = [], [], []

    def start(self, *flags, count=1):
        """Workers that are made afterwards find them."""
        self.addresses, self.flags = ["127.0.0.1:0"] * count, flags
        for index in range(count):
            self.start_one(index)
        self.monkeypatch.setenv("SIRTAKI_SERVERS", ",".join(self.addresses))

    def start_one(self, index):
        variables = {"SIRTAKI_SERVERS": ",".join(self.addresses)}
        self.addresses[index] = self.spawn(f"--index={index}", *self.flags, **variables).stdout.readline().split()[-1]

    def spawn(self, *flags, **variables):
        command = [Path(sys.executable).with_name("sirtaki"), "server", "--checkpoint-dir", self.folder, *flags]
        self.processes.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True))
        return self.processes[-1]


@pytest.fixture
def servers(tmp_path, monkeypatch):
    monkeypatch.setenv("SIRTAKI_TOKEN", "of this test")
    monkeypatch.delenv("SIRTAKI_SERVERS", raising=False)
    servers = Servers(tmp_path / "checkpoints", monkeypatch)
    faulthandler.dump_traceback_later(DEADLINE_SECONDS, exit=True, file=sys.__stderr__)
    yield servers
    faulthandler.cancel_dump_traceback_later()
    for process in servers.processes:
        with process:
            process.kill()
