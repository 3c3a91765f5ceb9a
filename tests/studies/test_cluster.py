"""The Ray engine, on a real cluster of two nodes that never leaves the loopback interface."""

import importlib.util
import ipaddress
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from earmark.corpora.bundled import unpack_demo_voices

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`"),
]


_CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster

cluster, nodes = Cluster(), []
for cache in sys.argv[1:]:
    os.environ.update(EARMARK_CACHE=cache, ON_NODE="1")
    # With no TPU to detect, Ray asks no cloud's metadata service about one.
    nodes.append(cluster.add_node(num_cpus=1, resources={"TPU": 0}, include_dashboard=False))
print(cluster.address, flush=True)
if sys.stdin.readline():
    cluster.remove_node(nodes[1], allow_graceful=False)
    sys.stdin.read()
cluster.shutdown()
"""


def list_cache_entries(cache, kind):
    return [entry for entry in (cache / kind).glob("[0-9a-f]*") if entry.is_dir()]


@contextmanager
def start_cluster(**variables):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:  # short, for sockets
        home = Path(name)
        # With usage statistics off, Ray's head still asks cloud metadata services where it runs
        # unless this file says so, and still reports that they are off if it has an address.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {
            "HOME": name,
            "RAY_TMPDIR": name,
            "RAY_ADDRESS": "",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            # Loopback only. Otherwise Ray probes a public address to learn its own.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "no_proxy": "127.0.0.1",
            **variables,
        }
        caches = home / "head", home / "worker"
        with subprocess.Popen(
            [sys.executable, "-c", _CLUSTER, *caches],
            env=os.environ | env,
            cwd=home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield SimpleNamespace(
                pid=process.pid,
                caches=caches,
                env=env,
                options=("--engine", "ray", "--address", address),
                kill_worker=lambda: print(file=process.stdin, flush=True),
            )


@pytest.fixture(scope="module")
def cluster():
    with start_cluster() as running_cluster:
        yield running_cluster


def test_cluster_listens_on_loopback_only(cluster):
    importlib.import_module("ray")  # which puts its own copy of psutil on the path
    psutil = importlib.import_module("psutil")
    addresses = {
        connection.laddr.ip
        for process in psutil.Process(cluster.pid).children(recursive=True)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


@pytest.mark.skipif(sys.platform != "linux", reason="Ray's memory monitor needs Linux")
def test_run_killed_by_memory_monitor_fails_after_its_retries(start_study, write_study, tmp_path):
    monitor = {"RAY_memory_monitor_refresh_ms": "100", "RAY_memory_usage_threshold": "0.001"}
    with start_cluster(**monitor) as cluster:
        arguments = write_study(), "--out", "out", *cluster.options, "--retries", 1
        command = start_study(
            *arguments, env=cluster.env, cache=tmp_path / "cache", directory=tmp_path
        )
        assert command.process.wait(120) == 1
    assert "OutOfMemoryError" in json.loads(command.output.read_text())["cells"][0]["error"]


_USER_TRIGGER = """
import os
from dataclasses import dataclass
from earmark.triggers import Trigger
from loudness import GAIN

@dataclass(frozen=True, kw_only=True)
class Fade(Trigger):
    def apply(self, waveforms, sample_rate, seeds):
        assert ("shipped" in __file__) == ("ON_NODE" in os.environ)
        return waveforms * GAIN
"""


def test_two_nodes_reproduce_local_results_from_uploads(
    cluster, start_study, extract_results, write_study, tmp_path
):
    (tmp_path / "own.py").write_text(_USER_TRIGGER)
    (tmp_path / "loudness.py").write_text("GAIN = 0.25\n")
    for speaker in sorted(unpack_demo_voices().iterdir())[:3]:
        shutil.copytree(speaker, tmp_path / "voices" / speaker.name)
    grid = 'voices = "voices"\n[grid]\ntrigger = ["vsvc", "own:Fade", "none"]'
    arguments = write_study(grid, trigger=""), "--allow-code", "--out"
    paths = {"cache": tmp_path / "cache", "directory": tmp_path}

    remote = start_study(*arguments, "ray", *cluster.options, env=cluster.env, **paths).finish()
    assert not (tmp_path / "cache" / "models").exists()
    assert all(
        list_cache_entries(cache, "models") and list_cache_entries(cache, "shipped")
        for cache in cluster.caches
    )
    assert extract_results(remote) == extract_results(
        start_study(*arguments, "local", **paths).finish()
    )
    assert (tmp_path / "ray" / remote["cells"][0]["folder"] / "model" / "model.json").is_file()


def test_unsatisfiable_resource_request_is_rejected(cluster, start_study, write_study, tmp_path):
    arguments = write_study(), "--out", "out", *cluster.options, "--cpus", 2
    command = start_study(*arguments, env=cluster.env, cache=tmp_path / "cache", directory=tmp_path)
    assert command.process.wait(600) == 1
    assert "No node of the cluster has 2 CPU" in command.messages.read_text()


def test_wrong_token_is_rejected(cluster, start_study, write_study, tmp_path):
    env = cluster.env | {"RAY_AUTH_TOKEN": "0" * 64}
    arguments = write_study(), "--out", "out", *cluster.options
    command = start_study(*arguments, env=env, cache=tmp_path / "cache", directory=tmp_path)
    assert command.process.wait(600) == 1
    assert "Error: Cannot join the Ray cluster" in command.messages.read_text()


def test_killed_node_changes_no_result(
    cluster, start_study, reference_record, extract_results, tmp_path
):
    head, worker = cluster.caches
    for cache in cluster.caches:
        shutil.rmtree(cache, ignore_errors=True)
    arguments = "smoke", "--out", "out", *cluster.options
    command = start_study(*arguments, env=cluster.env, cache=tmp_path / "cache", directory=tmp_path)
    command.wait_until(lambda: list_cache_entries(worker, "features"))  # it has begun to train
    cluster.kill_worker()
    record = command.finish()
    assert (record["trained"], record["failed"]) == (4, 0)
    assert extract_results(record) == extract_results(reference_record)
    assert len(list_cache_entries(head, "models")) == 6  # so the lost run was done again
