"""The report: one Markdown file."""

from dataclasses import dataclass, field
from pathlib import Path

from workloads import Workload

PASSED, FAILED, NOT_RUN, NOT_APPLICABLE = "passed", "failed", "not run", "not applicable"
STATUSES = PASSED, FAILED, NOT_RUN, NOT_APPLICABLE
METHOD = """\
TFLOP/s of useful work: 4 x 128 for each pair of query and key that the mask leaves, in each head.
All is f16 with a head dimension of 128. A prefill has 16 heads and 16,384 tokens in all, and its
window is 1,024 keys. Paged rows have 32 query heads, 8 key heads and pages of 16; the peers get
those keys contiguous. Decode gives GB/s of cache. Each figure is a median between CUDA events, and
only a result that agrees with float64 on a sample of rows has one. attnc's includes its launch
latency, since it waits after each run; the peers' runs are queued."""


@dataclass
class Outcome:
    name: str
    status: str
    detail: str = ""


@dataclass
class Report:
    path: Path
    machine: list[str]
    workloads: list[Workload]
    is_rehearsal: bool
    stages: dict[str, list[Outcome]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    # By contender, then by workload. A rehearsal has no times.
    ms: dict[str, dict[str, float | None]] = field(default_factory=dict)

    def count(self, status: str) -> int:
        return sum(o.status == status for outcomes in self.stages.values() for o in outcomes)

    def summary(self) -> str:
        return ", ".join(f"{self.count(status)} {status}" for status in STATUSES)

    def write(self) -> None:
        title = "A rehearsal on the stand-in driver" if self.is_rehearsal else "attnc on a GPU"
        stages = [
            [stage, *(sum(o.status == s for o in found) for s in STATUSES), self.seconds[stage]]
            for stage, found in self.stages.items()
        ]
        notes = [
            f"- {stage}, {o.name}: **{o.status}**: {' '.join(o.detail.split())}"
            for stage, found in self.stages.items()
            for o in found
            if o.status != PASSED
        ]
        rates = [[w.name, *(self.rate(w, ms) for ms in self.ms.values())] for w in self.workloads]
        parts = [
            f"# {title}",
            "\n".join(f"- {fact}" for fact in self.machine),
            table(["stage", *STATUSES, "seconds"], stages),
            "## Speed",
            "Nothing was timed: there is no GPU here." if self.is_rehearsal else METHOD,
            table(["workload", *self.ms], rates),
            "## What did not pass",
            "\n".join(notes) or "Nothing.",
        ]
        self.path.write_text("\n\n".join(parts) + "\n")

    def rate(self, work: Workload, times: dict[str, float | None]) -> str:
        if work.name not in times:
            return "-"
        if self.is_rehearsal:
            return "ran"
        ms = times[work.name]
        if work.kind == "decode":
            return f"{work.cache_bytes() / ms / 1e6:.0f} GB/s ({ms:.3f} ms)"
        return f"{work.flops() / ms / 1e9:.0f} ({ms:.3f} ms)"


def table(heading: list[str], rows: list[list]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
