"""Autoscaling from no worker to several and back."""

from benchmarks.support.cluster.installation import SLOW
from benchmarks.support.cluster.traffic import steady_traffic


def test_from_zero_to_several_and_back(studio):
    policy = {
        "minReplicas": 0,
        "maxReplicas": studio.size,
        "targetWorkSeconds": 1,
        "scaleDownDelaySeconds": 5,
    }

    def gpus_are_given_back():
        studio.until(lambda: not studio.pods("worker"), SLOW)
        assert studio.until_condition("Ready", "ScaledToZero")["status"] == "True"

    with steady_traffic(studio, clients=1, pause=1):
        studio.change(autoscaling=policy)
        studio.until(lambda: studio.status().get("desiredWorkers", studio.size) < studio.size, SLOW)
    gpus_are_given_back()

    # Each client has one image open. Together they must be over `targetWorkSeconds` for each worker,
    # also on a fast machine, where such an image takes about 0.9 s.
    with steady_traffic(studio, clients=8 * studio.size, pause=0, size="128x128", steps=100) as traffic:
        studio.until_status(desiredWorkers=studio.size)
        studio.until(lambda: len(set(traffic.workers)) == studio.size, SLOW)
        for pod in studio.pods("worker").values():
            preferences = pod["spec"]["affinity"]["nodeAffinity"][
                "preferredDuringSchedulingIgnoredDuringExecution"
            ]
            assert {p["preference"]["matchFields"][0]["values"][0] for p in preferences} == set(studio.gpus)
    gpus_are_given_back()
