"""A real Ray cluster on loopback, for the tuner to join."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys

from support import NO_COMPILER

from autotune.launch.private_ray import make_home, private_environment

CLUSTER = """
import json, sys
from ray.cluster_utils import Cluster

head, *others = [node | {"object_store_memory": 80 << 20} for node in json.loads(sys.argv[1])]
cluster = Cluster(initialize_head=True, head_node_args=head | {"include_dashboard": False})
added = [cluster.add_node(**node) for node in others]
cluster.wait_for_nodes()
print(cluster.address, flush=True)
for _ in sys.stdin:  # a line asks for the last node to be replaced
    cluster.remove_node(added.pop(), allow_graceful=False)
    added.append(cluster.add_node(**others[-1]))
cluster.shutdown()
"""


@contextlib.contextmanager
def ray_cluster(nodes, variables=None, started_by=()):
    """Gives the address, what a client needs in its environment, and a control."""
    home = make_home()
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
    environment = private_environment(os.environ, home) | settings | NO_COMPILER | {"RAY_TMPDIR": str(home)}
    (home / ".ray").mkdir()
    (home / ".ray/auth_token").write_text(secrets.token_hex())  # which an older `Cluster` does not make itself
    command = [*started_by, sys.executable, "-c", CLUSTER, json.dumps(nodes)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment | (variables or {}), **pipes) as process:
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(home / ".ray/auth_token")}
        address = process.stdout.readline().strip()
        assert address, "the cluster did not start"
        yield address, settings | token, process.stdin
    shutil.rmtree(home, ignore_errors=True)
