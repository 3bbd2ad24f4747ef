"""Two Ray nodes, one of which is killed mid-job. See tools/two-nodes."""

import os
import socket
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import featstore
from trials.backends import array_for

HEAD, SECOND, PORT = "10.77.0.1", "10.77.0.2", 6379
ITEMS = [(f"item-{number}", number) for number in range(400)]


def ray_start(address: str, *options: str) -> list[str]:
    routes = subprocess.run(["ip", "route", "show", "default"], capture_output=True, check=True)
    assert not routes.stdout, "run this under tools/isolated"
    size = "--object-store-memory=100000000"
    return ["ray", "start", f"--node-ip-address={address}", "--disable-usage-stats", size, *options]


def start_head(address: str, cores: int, folder: str) -> None:
    options = "--head", f"--port={PORT}", "--include-dashboard=false", f"--temp-dir={folder}"
    subprocess.run(
        ray_start(address, *options, f"--num-cpus={cores}"), check=True, stdout=subprocess.DEVNULL
    )


def start_second_node(folder: str) -> subprocess.Popen[bytes]:
    """Killing the process that this gives ends every process of the node, and its link."""
    link = f"ip link set lo up && ip addr add {SECOND}/24 dev veth1 && ip link set veth1 up"
    script = f'read && {link} && "$@"'
    command = ray_start(SECOND, f"--address={HEAD}:{PORT}", "--num-cpus=1", "--block")
    namespaces = "unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
    node = subprocess.Popen(
        [*namespaces, "bash", "-c", script, "node", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    )
    while os.readlink(f"/proc/{node.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    # The head's address is on its loopback interface, which outlives the second node's link.
    for step in (
        f"addr add {HEAD}/32 dev lo",
        f"link add veth0 type veth peer name veth1 netns {node.pid}",
        "link set veth0 up",
        f"route add {SECOND} dev veth0 src {HEAD}",
    ):
        subprocess.run(["ip", *step.split()], check=True)
    start_head(HEAD, 1, folder)
    node.stdin.write(b"\n")
    node.stdin.flush()
    return node


def main() -> None:
    os.environ.update(RAY_health_check_period_ms="1000", RAY_health_check_timeout_ms="2000")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder, node = Path(name), start_second_node(name)
        calls = folder / "calls"
        calls.touch()

        def compute(number: int) -> np.ndarray:
            with open(calls, "a") as log:
                log.write(
                    "second\n" if "veth1" in dict(socket.if_nameindex()).values() else "head\n"
                )
            time.sleep(0.05)
            return array_for(number)

        def kill_mid_job(report: featstore.Report) -> None:
            if node.poll() is None and calls.read_text().count("second") >= 40:
                time.sleep(0.2)  # into its next task
                node.kill()
                node.wait()

        report = featstore.extract(
            ITEMS,
            compute,
            folder / "ray",
            ray=f"{HEAD}:{PORT}",
            progress=kill_mid_job,
            tick_power=-5,
        )
        featstore.extract(ITEMS, array_for, folder / "local", tick_power=-5)
        on_ray, local = featstore.open(folder / "ray"), featstore.open(folder / "local")
        findings, counts = featstore.verify(folder / "ray"), Counter(calls.read_text().split())
        assert node.poll() is not None and counts.total() > len(ITEMS), (
            "the kill interrupted nothing"
        )
        assert (report.written, report.failed, findings.damaged) == (len(ITEMS), [], [])
        assert sorted(on_ray) == sorted(local)
        assert all(np.array_equal(on_ray[id], array) for id, array in local.items())
        print(
            f"The head computed {counts['head']} items, and the second node {counts['second']} "
            f"before it was killed. The store holds all {findings.intact}, verifies, and equals a "
            "local run's."
        )


if __name__ == "__main__":
    main()
