"""What all tests share: a working Ctrl-C, and parameter servers for workers that are threads of pytest."""

import os
import signal
import subprocess
import sys

import pytest


def pytest_configure():
    # A shell starts its background jobs with the signal ignored, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--must-pass", type=int, default=0, metavar="N", help="fail if fewer tests pass")


def pytest_sessionfinish(session):
    passed = len(session.config.pluginmanager.get_plugin("terminalreporter").stats.get("passed", []))
    if passed < (wanted := session.config.getoption("must_pass")):
        pytest.exit(f"only {passed} tests have passed, and {wanted} must", pytest.ExitCode.TESTS_FAILED)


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
        command = [sys.executable, "-m", "sirtaki", "server", "--checkpoint-dir", self.folder, *flags]
        self.processes.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True))
        return self.processes[-1]


@pytest.fixture
def servers(tmp_path, monkeypatch):
    monkeypatch.setenv("SIRTAKI_TOKEN", "of this test")
    monkeypatch.delenv("SIRTAKI_SERVERS", raising=False)
    servers = Servers(tmp_path / "checkpoints", monkeypatch)
    yield servers
    for process in servers.processes:
        with process:
            process.kill()
