"""A user's Ray cluster, on loopback. It prints its address, and answers each line of input with one of JSON."""

import json
import os
import sys

from asyncllm.ranks.ray_cluster import LOOPBACK_ONLY_ENV
from asyncllm.replicas.cluster import SETTINGS, start_head


def main():
    os.environ.update(SETTINGS | LOOPBACK_ONLY_ENV)
    # Ray takes the number of GPUs on trust.
    address = start_head(num_cpus=3, num_gpus=3, log_to_driver=False).address_info["gcs_address"]
    import ray
    from ray import serve

    print(json.dumps(address), flush=True)
    for line in sys.stdin:
        match line.split():
            case ["actors"]:
                answer = [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]
            case ["groups"]:
                answer = sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values())
            case ["close-engine", port]:
                (name,) = (name for name in serve.status().applications if name.endswith(f"-{port}"))
                handle = serve.get_app_handle(name)
                answer = handle.close.remote().result()
                handle.shutdown()
        print(json.dumps(answer), flush=True)
    ray.shutdown()


if __name__ == "__main__":
    main()
