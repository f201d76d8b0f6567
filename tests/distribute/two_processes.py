"""Runs a program in two real processes, which talk over gloo on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

JOIN = """
import sys, jax

address, rank, devices = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", devices)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
"""


def run_in_two_processes(program, folder, devices_each):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", JOIN + program, address]
    processes = [
        subprocess.Popen([*command, rank, str(devices_each)], cwd=folder, env=environment)
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
