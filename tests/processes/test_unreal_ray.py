"""UNREAL's launcher for Ray, on a cluster that the test starts."""

import threading

import pytest
from support import TESTS, UNREAL, checkpoint, results, wait_for_step


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes on the loopback interface."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback alone, on any system
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    import ray
    from ray.cluster_utils import Cluster

    # Ray's API server asks cloud metadata services where it runs, even with usage statistics off.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
    cluster = Cluster()
    cluster.nodes = [cluster.add_node(num_cpus=1, include_dashboard=False) for _ in range(2)]
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def test_unreal_learns_on_a_cluster_that_loses_a_node(cluster, tmp_path):
    import unreal_ray

    def lose_a_node():
        wait_for_step(tmp_path, 500)
        cluster.remove_node(cluster.nodes[1], allow_graceful=False)
        lost_at.append(checkpoint(tmp_path)["step"])

    lost_at = []
    (thread := threading.Thread(target=lose_a_node, daemon=True)).start()
    flags = "--env stand_ins:Choice-v0 --total-timesteps 6000 --learning-rate 0.01 --checkpoint-seconds 0.1"
    flags += " --eval-episodes 10"
    unreal_ray.main(["--address", cluster.address, "--", *UNREAL, *flags.split(), "--run-dir", str(tmp_path)])
    thread.join()
    assert results(tmp_path)["machine"]["workers"] == 2
    assert lost_at[0] < 6000 <= results(tmp_path)["step"]
    assert results(tmp_path)["eval"]["train"]["mean"] > 4.5  # of 5; chance is 2.5
