import os

from batchrules.testing._outcomes import Finding


def test_a_crash_costs_only_the_transform_that_crashed(worker):
    def run(transforms):
        if "jacrev" in transforms:
            worker.call(os._exit, 1)
        return [Finding(transform, worker.call(str, "ok")) for transform in transforms]

    outcomes = {finding.transform: finding.outcome for finding in worker.findings(run)}
    assert outcomes == {"vmap": "ok", "vmap_vjp": "ok", "jacrev": "crash", "vmap_jvp": "ok"}
