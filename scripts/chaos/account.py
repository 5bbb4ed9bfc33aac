"""Puts every request under a heading, and tells which ones gpulb had promised to serve."""

from collections import Counter

from clients import Request
from events import Trouble

BROKEN = "BROKEN PROMISE"


def met(request: Request, troubles: list[Trouble], kind: str) -> list[Trouble]:
    return [
        trouble
        for trouble in troubles
        if trouble.kind == kind
        and trouble.upstream in (None, request.upstream)
        and request.began <= trouble.ended
        and trouble.began <= request.ended
    ]


def heading(request: Request, runs: int, troubles: list[Trouble]) -> str:
    deaths = met(request, troubles, "dead")
    died_under_it = any(death.gpu == request.gpu for death in deaths)
    is_idempotent = request.upstream == "resent"
    if runs > (2 if is_idempotent and deaths else 1):
        return f"{BROKEN}: ran {runs} times"
    match request.outcome:
        case "ok" if runs > 0:
            return "served" if runs == 1 else "served at the second try"
        case "worker_failed" if died_under_it and (not is_idempotent or len(deaths) > 1):
            return "its worker died, and it may not be sent again"
        case "cut" if died_under_it:
            return "its worker died during the response, visibly"
        case "sick" if any(sickness.gpu == request.gpu for sickness in met(request, troubles, "sick")):
            return "failed by a sick worker before its ejection"
        case "timeout" if any(hang.gpu in (request.gpu, request.pin) for hang in met(request, troubles, "hung")):
            return "timed out on a hung worker"
        case "gpu_unavailable" if runs == 0 and any(out.gpu == request.pin for out in met(request, troubles, "out")):
            return "pinned to a GPU that was out"
        case "goaway" if met(request, troubles, "upgrade"):
            return "its client, httpx over HTTP/2, failed on an upgrade's GOAWAY"
        case outcome if (outcome in ("cut", "UNAVAILABLE") or "Error(" in outcome) and met(request, troubles, "down"):
            return "gpulb was killed"
    return f"{BROKEN}: {request.outcome}"


def most_failures_of_one_sickness(requests: list[Request], troubles: list[Trouble]) -> int:
    """Pinned requests are left out, as they do not count against a worker."""
    failed = [request for request in requests if request.outcome == "sick" and request.pin is None]
    counts = Counter(sickness.began for request in failed for sickness in met(request, troubles, "sick"))
    return max(counts.values(), default=0)
