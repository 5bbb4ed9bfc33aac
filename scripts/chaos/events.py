"""What is done to gpulb, with a record of the losses that each may cause."""

import itertools
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from instance import GPUS, POOLED, UPSTREAMS, Instance, until
from worker import ERRORS

GPU_IS_LOST = "-15"
# A gRPC channel fails its calls until it has tried to connect again.
RECONNECT_SECONDS = 1


@dataclass
class Trouble:
    """`dead`, `sick` and `hung` are of one worker, `out` is of a whole GPU, and `down` and `upgrade` of gpulb."""

    kind: str
    upstream: str | None
    gpu: int
    began: float
    ended: float


class Events:
    def __init__(self, instance: Instance, seed: int) -> None:
        self.gpulb, self.draw = instance, random.Random(seed)
        self.sicknesses = itertools.cycle([*ERRORS, "event"])
        self.troubles: list[Trouble] = []
        self.gpu, self.upstream = 0, UPSTREAMS[0]

    def endless(self) -> Iterator[Callable[[], None]]:
        """Each round has every kind, in a new order."""
        planned = [self.roll_out, self.edit_twice, self.edit_live, self.edit_invalid, self.edit_broken, self.restart]
        planned += [self.restart_copies, self.unload_and_load, self.upgrade, self.upgrade, self.upgrade_in_a_rollout]
        faults = [
            *[self.kill] * 4,
            self.kill_a_copy,
            self.kill_a_copy,
            self.kill_in_a_rollout,
            self.kill_gpulb,
            self.freeze,
            self.lose_gpu,
            self.fatal_xid,
        ]
        faults += [*[self.sicken] * 3, self.hang, self.hang_with_a_timeout]
        while True:
            for event in self.draw.sample([*planned, self.drain, *faults], len(planned) + 1 + len(faults)):
                self.gpu, self.upstream = self.draw.randrange(GPUS), self.draw.choice(UPSTREAMS)
                yield event

    def replaces_gpulb(self, event: Callable[[], None]) -> bool:
        return event in (self.upgrade, self.upgrade_in_a_rollout, self.kill_gpulb)

    @contextmanager
    def trouble(self, kind: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.troubles.append(
            Trouble(
                kind, None if kind in ("out", "down", "upgrade") else self.upstream, self.gpu, began, time.monotonic()
            )
        )

    def harm(self, kind: str, action: Callable[[int], None]) -> None:
        pid = self.gpulb.worker(self.upstream, self.gpu)["pid"]
        with self.trouble(kind):
            action(pid)
            until("the worker is gone", lambda: self.gpulb.worker(self.upstream, self.gpu)["pid"] != pid)

    def kill(self) -> None:
        self.harm("dead", lambda pid: os.kill(pid, signal.SIGKILL))

    def kill_a_copy(self) -> None:
        def copies() -> list[Any]:
            return [w for w in self.gpulb.status()["workers"] if w["upstream"] in POOLED and w["pid"]]

        while not (running := copies()):
            time.sleep(0.05)
        copy = self.draw.choice(running)
        self.upstream, self.gpu = copy["upstream"], int(copy["gpus"][0])
        with self.trouble("dead"), suppress(ProcessLookupError):
            os.kill(copy["pid"], signal.SIGKILL)
            until("the copy is gone", lambda: all(other["pid"] != copy["pid"] for other in copies()))

    @contextmanager
    def keeping_the_workers(self) -> Iterator[None]:
        before = self.gpulb.fixed_pids()
        yield
        if (after := self.gpulb.fixed_pids()) != before:
            raise RuntimeError(f"the workers were {before}, and are {after}")

    def upgrade(self) -> None:
        with self.keeping_the_workers(), self.trouble("upgrade"):
            self.gpulb.upgrade()

    def upgrade_in_a_rollout(self) -> None:
        self.begin_rollout()
        with self.trouble("upgrade"):
            self.gpulb.upgrade()
            self.gpulb.command("reload")

    def kill_gpulb(self) -> None:
        with self.keeping_the_workers(), self.trouble("down"):
            os.kill(self.gpulb.server_pid, signal.SIGKILL)
            self.gpulb.process.wait()
            time.sleep(self.draw.random())
            self.gpulb.start()
            time.sleep(RECONNECT_SECONDS)

    def restart_copies(self) -> None:
        self.gpulb.command("restart", self.draw.choice(POOLED))

    def unload_and_load(self) -> None:
        self.gpulb.command("unload")
        self.gpulb.command("load", self.draw.choice(POOLED))

    def freeze(self) -> None:
        self.harm("dead", lambda pid: os.kill(pid, signal.SIGSTOP))

    def sicken(self) -> None:
        sickness = next(self.sicknesses)
        self.harm("sick", lambda pid: self.gpulb.write(f"sick-{pid}", sickness))

    def hang(self) -> None:
        self.harm("dead", lambda pid: self.gpulb.write(f"sick-{pid}", "deep hang"))

    def hang_with_a_timeout(self) -> None:
        with self.trouble("hung"):
            self.set_timeout("3s")
            self.harm("dead", lambda pid: self.gpulb.write(f"sick-{pid}", "hang"))
            self.set_timeout("none")

    def set_timeout(self, timeout: str) -> None:
        self.gpulb.timeout = timeout
        self.gpulb.configure()
        self.gpulb.command("reload")

    def begin_rollout(self) -> None:
        self.gpulb.version += 1
        self.gpulb.configure()
        until("the edit is seen", lambda: not self.gpulb.are_all_ready())

    def roll_out(self) -> None:
        self.begin_rollout()
        self.gpulb.command("reload")

    def edit_twice(self) -> None:
        self.begin_rollout()
        self.gpulb.version += 1
        self.gpulb.configure()
        self.gpulb.command("reload")

    def kill_in_a_rollout(self) -> None:
        self.begin_rollout()
        # The rollout reaches this one last.
        self.upstream, self.gpu = UPSTREAMS[-1], GPUS - 1
        self.kill()
        self.gpulb.command("reload")

    def edit_live(self) -> None:
        self.gpulb.concurrency = self.draw.randint(2, 8)
        self.gpulb.configure()
        self.gpulb.process.send_signal(signal.SIGHUP)

    def edit_invalid(self) -> None:
        self.gpulb.write("config.yaml", "upstreams: {m: {comand: x}}")
        self.gpulb.command("reload", exits=1)
        self.gpulb.configure()
        self.gpulb.command("reload")

    def edit_broken(self) -> None:
        self.gpulb.configure("broken")
        self.gpulb.command("reload", exits=1)
        self.gpulb.configure()
        self.gpulb.command("reload")

    def restart(self) -> None:
        self.gpulb.command("restart", self.upstream)

    def drain(self) -> None:
        with self.trouble("out"):
            self.gpulb.command("drain", str(self.gpu))
            self.gpulb.command("undrain", str(self.gpu))

    def until_stopped(self) -> None:
        until("its workers stop", lambda: all(self.gpulb.worker(u, self.gpu)["state"] == "stopped" for u in UPSTREAMS))

    def lose_gpu(self) -> None:
        with self.trouble("out"):
            self.gpulb.write(f"{self.gpu}.busy", GPU_IS_LOST)
            self.until_stopped()
            self.gpulb.write(f"{self.gpu}.busy", "0")
            self.gpulb.until_all_ready()

    def fatal_xid(self) -> None:
        with self.trouble("out"):
            self.gpulb.write(f"{self.gpu}.xid", "48")
            self.until_stopped()
            self.gpulb.command("undrain", str(self.gpu))
