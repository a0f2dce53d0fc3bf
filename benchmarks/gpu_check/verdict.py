"""The verdict and the summary of a gpu_check report."""

from collections import Counter

from benchmarks.records import FAILED, NOT_RUN, PEER_FAILED, RUNNING, TIMED_OUT

EXIT_STATUSES = {"PASSED": 0, "FAILED": 1, "INCOMPLETE": 3}


def list_outcomes(report, status):
    """The (name, detail) of each record with `status`, and of each step that has its own detail."""
    for name, step in report["steps"].items():
        yield from ((x["name"], x["detail"]) for x in step["records"] if x["status"] == status)
        if step["status"] == status and step["detail"]:
            yield f"step {name}", step["detail"]


def get_verdict(report):
    """FAILED means that gpusample failed. A timeout is INCOMPLETE. Peer failures are ignored."""
    if any(list_outcomes(report, FAILED)):
        return "FAILED"
    statuses = {step["status"] for step in report["steps"].values()}
    if report["unfinished"] or statuses & {RUNNING, TIMED_OUT, NOT_RUN}:
        return "INCOMPLETE"
    return "PASSED"


def format_summary(report):
    """The failures come last, because a remote terminal may keep only the end of the output."""
    lines = [f"{report['card']}, commit {report['commit']}, sources {report['sources']}"]
    for name, step in report["steps"].items():
        counts = Counter(x["status"] for x in step["records"] if not x.get("peer"))
        totals = "".join(f", {count} {status}" for status, count in counts.items())
        lines.append(f"  {name}: {step['status']} in {step['seconds']} s{totals}")
    # An absent peer fails in the same way for every job.
    peer_failures = {detail: name for name, detail in list_outcomes(report, PEER_FAILED)}
    lines += [f"PEER FAILED {name}: {detail[:200]}" for detail, name in peer_failures.items()]
    for status in (NOT_RUN, TIMED_OUT):
        lines += [f"{status.upper()} {x}: {detail}" for x, detail in list_outcomes(report, status)]
    reason = f" ({report['unfinished']})" if report["unfinished"] else ""
    lines.append(f"Verdict: {get_verdict(report)}{reason}")
    failures = list(list_outcomes(report, FAILED))
    width = 300 if len(failures) <= 25 else 100
    lines += [f"FAILED {name}: {detail[:width]}" for name, detail in failures]
    return "\n".join(lines) + "\n"
