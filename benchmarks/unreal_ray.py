"""UNREAL on a Ray cluster: the script's own workers as actors, which trade gradients for weights with this process.

    python benchmarks/unreal_ray.py --address ADDRESS --actors 4 -- --env doom/health_gathering

Flags after `--` go to the script, whose defaults follow the number of actors as they do that of its own workers.
A lost actor is started again, with an empty replay; the others go on meanwhile.
"""

import sys
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import ray
import torch
import tyro

import unreal_a3c as unreal


class Worker:
    """Runs the script's worker, and stands in for the shared memory that it pulls from and pushes to."""

    def __init__(self, job: Callable[..., Any], rank: int, args: unreal.Args, num_actions: int) -> None:
        torch.set_num_threads(1)
        cv2.setNumThreads(1)
        self.num_actions, self.reports = num_actions, job(rank, args, self)

    def pull(self) -> tuple[torch.Tensor, int]:
        return self.weights, self.step

    def push(self, rank: int, gradient: torch.Tensor, steps: int) -> None:
        self.gradient = gradient

    def update(self, weights: np.ndarray, step: int) -> tuple[np.ndarray | None, Any]:
        """A gradient and its report, or the message with which the worker stops the run."""
        self.weights, self.step = torch.tensor(weights), step
        try:
            report = next(self.reports)
        except SystemExit as error:  # Ray would take this for a lost actor, and start it again
            return None, str(error).removeprefix("error: ")
        return self.gradient.numpy(), report

    def close(self) -> None:
        self.reports.close()


@dataclass
class Cluster:
    """UNREAL on a Ray cluster. Flags after `--` go to the script."""

    address: str = "auto"
    """the cluster's address"""
    actors: int = 2
    """workers, of one core each: the script's --workers"""

    def launch(
        self, job: Callable[..., Any], args: unreal.Args, shared: unreal.Shared, stop: list[int]
    ) -> Generator[unreal.Report, None, None]:
        """Takes the place of the script's `in_workers`."""
        remote: Any = ray.remote(num_cpus=1, max_restarts=-1, scheduling_strategy="SPREAD")(Worker)  # type: ignore
        idle = [remote.remote(unreal.Parcel(job), rank, args, shared.num_actions) for rank in range(args.workers)]
        workers, updates, serving = list(idle), 0, 0.0
        busy: dict[Any, Any] = {}  # workers, by the call that they are making
        try:
            while shared.pull()[1] < args.total_timesteps and not stop:
                began, (weights, step) = time.monotonic(), shared.pull()
                busy |= {worker.update.remote(weights.numpy(), step): worker for worker in idle}
                serving += time.monotonic() - began
                ready, _ = ray.wait(list(busy), timeout=1)
                began, idle = time.monotonic(), [busy.pop(call) for call in ready]
                for call in ready:
                    try:
                        gradient, report = ray.get(call)
                    except ray.exceptions.ActorDiedError as error:  # its node was reclaimed, or it cannot start
                        unreal.check(error.preempted, f"a worker failed: {error}")
                        continue
                    except (ray.exceptions.ActorUnavailableError, ray.exceptions.ObjectLostError):
                        time.sleep(0.1 * (not busy))  # while others work, they set the pace
                        continue
                    unreal.check(gradient is not None, f"a worker failed: {report}")
                    shared.push(0, torch.tensor(gradient), report[0])
                    updates, serving = updates + 1, serving + time.monotonic() - began
                    yield report
        finally:
            ray.wait([worker.close.remote() for worker in workers], num_returns=len(workers), timeout=5)
            for worker in workers:
                ray.kill(worker)
        if updates:
            print(f"An update: {weights.nbytes / 1e6:.1f} MB each way, {serving / updates * 1e3:.1f} ms of this server")


def main(argv: list[str]) -> None:
    cut = argv.index("--") if "--" in argv else len(argv)
    cluster = tyro.cli(Cluster, args=argv[:cut])
    unreal.check(1 <= cluster.actors <= 1024, f"--actors {cluster.actors} must be from 1 to 1024")
    ray.init(cluster.address, ignore_reinit_error=True)
    for module in (unreal, sys.modules[__name__]):  # so the nodes need the dependencies, and no copy of our code
        ray.cloudpickle.register_pickle_by_value(module)
    unreal.main(["--exp-name", "unreal_ray", "--workers", str(cluster.actors), *argv[cut + 1 :]], cluster.launch)


if __name__ == "__main__":
    main(sys.argv[1:])
