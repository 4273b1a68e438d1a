"""Two Ray nodes, until standard input closes. Prints their address and the second one's process id.

`ray start` joins no second node to a cluster that is kept on loopback, so this uses Ray's own test cluster.
"""

import json
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
    second = cluster.add_node(node_ip_address="127.0.0.1")
    print(json.dumps([cluster.address, second.all_processes["raylet"][0].process.pid]), flush=True)  # noqa: T201
    sys.stdin.read()
