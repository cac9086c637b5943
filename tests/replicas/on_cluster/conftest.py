"""One cluster for all these tests, as a user might have started it. It has three cores and three GPUs."""

import json
import secrets

import pytest

from tests.replicas.conftest import Script, start_script

GPUS = "4,5,6"  # names that are not their own positions


class Cluster(Script):
    def __init__(self, head, environment):
        super().__init__(head)
        self.environment, self.address = environment, json.loads(head.stdout.readline())
        self.joining = ["--ray-address", self.address, "--device", "cpu"]
        self.flags = [*self.joining, "--cpus-per-replica", 1]


@pytest.fixture(scope="package")
def cluster(environment):
    environment = environment | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment["CUDA_VISIBLE_DEVICES"] = GPUS
    with start_script("head", environment) as head:
        yield Cluster(head, environment)
