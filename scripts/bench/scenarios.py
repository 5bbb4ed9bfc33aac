"""The hosts and workloads that are measured."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

EQUAL_CARDS = (1.0,) * 8
TENANT_SLOWDOWN = 3.0
BATCH_COST = 0.05


@dataclass(frozen=True)
class Scenario:
    title: str
    load: float  # offered work as a share of what the host can do
    speeds: tuple[float, ...] = EQUAL_CARDS
    tenants: int = 0
    tenant_stay_seconds: float = 10.0
    slots: int = 1  # requests that a worker runs together
    seconds: float = 0.04  # a mean request, alone on a card of speed 1
    sigma: float = 0.25  # of the log-normal request size

    def arrivals(self, duration: float, seed: int) -> Iterator[tuple[float, float]]:
        """Each request's due time and work, in seconds. Every proxy gets the same."""
        cards = sum(self.speeds) - self.tenants * (1 - 1 / TENANT_SLOWDOWN)
        rate = self.load * cards * self.slots / batch_factor(self.slots) / self.seconds
        draw, due = random.Random(seed), 0.0
        while (due := due + draw.expovariate(rate)) < duration:
            yield due, draw.lognormvariate(math.log(self.seconds) - self.sigma**2 / 2, self.sigma)


def batch_factor(running: int) -> float:
    return 1 + BATCH_COST * (running - 1)


THREE_SPEEDS = (1.0, 0.5, 1.0, 0.25, 1.0, 0.5, 1.0, 0.25)
SCENARIOS = {
    "neighbour": Scenario("Another job on 3 of 8 GPUs", 0.4, tenants=3),
    "mixed": Scenario("Cards of three speeds", 0.45, speeds=THREE_SPEEDS),
    "mixed-batching": Scenario("Three speeds, batches of 8", 0.45, THREE_SPEEDS, slots=8, seconds=0.2, sigma=0.6),
    "mixed-busy": Scenario("Three speeds at 90% load", 0.9, speeds=THREE_SPEEDS),
    "even": Scenario("Equal cards", 0.75),
    "heavy-tail": Scenario("Equal cards, very unequal requests", 0.75, sigma=1.0),
    "batching": Scenario("Equal cards, batches of 8", 0.6, slots=8, seconds=0.2, sigma=0.6),
}
