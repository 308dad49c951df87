#!/usr/bin/env python3
"""Checks and times attnc on the first GPU, in under eight minutes, and writes one report.

It needs an attnc binary, and Python with numpy and torch. On the tests' stand-in driver it
rehearses: a few cases, small shapes, PyTorch on the CPU if it is installed, and no timings.
It exits with 1 if anything failed or was not reached.
"""

import argparse
import functools
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "conformance"))

import suite
import tensorfile
from bare import Driver
from report import FAILED, NOT_APPLICABLE, NOT_RUN, PASSED, Outcome, Report
from workloads import Workload, workloads

# Seconds from the start by which each stage ends. What one leaves over goes to the next.
DEADLINES = {
    "calibration": 30,
    "conformance": 150,
    "sanitizer": 190,
    "large shapes": 270,
    "timing": 370,
    "peers": 465,
}
# A kernel that hangs must not use up its stage.
PATIENCE = 25
RUNS = 30
TOOLS = "memcheck", "racecheck", "synccheck"
SANITIZED = ["core/causal_f16", "serving/mixed_step_page_size_16", "serving/paged_decode_bf16"]
REHEARSED = ["core/lengths_15_17", "core/refuses_broken_bound", "serving/fp8_cache_bf16"]
Tasks = dict[str, Callable[[], object]]


class Unmet(Exception):
    """A status other than a failure, and its reason."""


class Visit:
    """One run of all the stages."""

    def __init__(self, attnc: str, output: Path, scratch: Path) -> None:
        self.start, self.deadline = time.monotonic(), float("inf")
        # Its context also keeps the GPU awake, so that each further process starts sooner.
        self.gpu = Driver()
        self.binary, self.scratch = attnc, scratch
        self.rehearsal = "not a GPU" in self.gpu.name
        self.targets = [target for target in ("sm_80", "sm_90a") if self.gpu.runs(target)]
        self.workloads, self.verified = workloads(self.rehearsal), set()
        machine = [
            suite.require(self.attnc("--version"), "attnc").strip(),
            f"{self.gpu.name}, sm_{self.gpu.capability}",
            f"driver API {self.gpu.version // 1000}.{self.gpu.version % 1000 // 10}",
        ]
        self.report = Report(output, machine, self.workloads, self.rehearsal)

    def call(self, *command: object, patience: float = PATIENCE) -> subprocess.CompletedProcess:
        """A command that runs out of time is killed, and keeps what it has printed."""
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise Unmet(NOT_RUN, "the stage's time was up")
        words, limit = [str(word) for word in command], min(left, patience * self.slowness())
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
        with subprocess.Popen(words, start_new_session=True, **pipes) as process:
            try:
                out, err = process.communicate(timeout=limit)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                out, err = process.communicate()
                err = f"stopped after {limit:.0f} s\n{err}"
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def slowness(self) -> int:
        """A rehearsal must not fail on a busy machine."""
        return 10 if self.rehearsal else 1

    def attnc(self, *words: object) -> subprocess.CompletedProcess:
        return self.call(self.binary, *words)

    def stage(self, name: str, tasks: Tasks, workers: int = min(os.cpu_count(), 16)) -> None:
        def outcome(task: str) -> Outcome:
            if time.monotonic() > self.deadline:
                return Outcome(task, NOT_RUN, "the stage's time was up")
            try:
                tasks[task]()
            except Unmet as unmet:
                return Outcome(task, *unmet.args)
            except Exception as error:  # noqa: BLE001 - No slip may cost the rest of the report.
                print(f"FAIL  {name}, {task}: {error!r}", flush=True)
                return Outcome(task, FAILED, str(error))
            return Outcome(task, PASSED)

        begun, self.deadline = time.monotonic(), self.start + DEADLINES[name] * self.slowness()
        self.report.stages[name] = outcomes = []
        with ThreadPoolExecutor(workers) as pool:
            outcomes += pool.map(outcome, tasks)
        self.report.seconds[name] = round(time.monotonic() - begun)
        self.report.write()
        print(f"after {name}: {self.report.summary()}", flush=True)

    def run(self) -> None:
        def tasks(method: Callable, rows: list[tuple]) -> Tasks:
            def label(row: tuple) -> str:
                return " ".join(getattr(part, "name", part) for part in row)

            return {label(row): functools.partial(method, *row) for row in rows}

        corpus = sorted((HERE.parent / "calibration/cases").iterdir())
        self.stage("calibration", tasks(self.calibrate, [(case,) for case in corpus]))
        cases = suite.names(REHEARSED if self.rehearsal else [""])
        rows = [(case, target) for target in self.targets for case in cases]
        self.stage("conformance", tasks(self.conform, rows))
        cases = REHEARSED[:1] if self.rehearsal else SANITIZED
        rows = [(case, target, tool) for tool in TOOLS for target in self.targets for case in cases]
        self.stage("sanitizer", tasks(self.sanitize, rows))

        with ThreadPoolExecutor() as pool:
            list(pool.map(self.save_inputs, {w.file: w for w in self.workloads}.values()))
        # FlexAttention compiles here, into its cache, while nothing is being timed.
        kinds = [(kind,) for kind in dict.fromkeys(work.kind for work in self.workloads)]
        warming = tasks(self.warm_peers, kinds[:1] if self.rehearsal else kinds)
        rows = [(work, target) for work in self.workloads for target in reversed(self.targets)]
        self.stage("large shapes", warming | tasks(self.verify, rows))
        self.stage("timing", tasks(self.time, rows), workers=1)
        self.stage("peers", {"PyTorch": self.time_peers}, workers=1)

    def calibrate(self, case: Path) -> None:
        target = re.search(r"^\.target (\w+)", (case / "kernel.ptx").read_text(), re.MULTILINE)[1]
        if not self.gpu.runs(target):
            raise Unmet(NOT_APPLICABLE, f"it is for {target}")
        suite.require(self.call(sys.executable, HERE / "bare.py", case), "it")

    def conform(self, case: str, target: str, attnc: suite.Attnc | None = None) -> None:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            suite.check(suite.build(case), Path(folder), attnc or self.attnc, target, "cuda")

    def sanitize(self, case: str, target: str, tool: str) -> None:
        folders = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
        found = shutil.which("compute-sanitizer", path=folders)
        if not found and not self.rehearsal:
            raise Unmet(NOT_RUN, "compute-sanitizer was not found")
        # The stand-in has the interpreter's sanitizer instead.
        wrapper = [] if self.rehearsal else [found, "--tool", tool, "--error-exitcode", 99]

        def attnc(verb: str, *words: object) -> subprocess.CompletedProcess:
            return self.call(*wrapper * (verb == "run"), self.binary, verb, *words)

        self.conform(case, target, attnc)

    def save_inputs(self, work: Workload) -> None:
        tensorfile.save(self.scratch / f"{work.file}.safetensors", work.inputs())

    def job(self, work: Workload, target: str) -> list[object]:
        inputs = self.scratch / f"{work.file}.safetensors"
        source = self.scratch / f"{work.name} {target}.attn"
        source.write_text(work.source())
        return [source, "--inputs", inputs, "--target", target, "--backend", "cuda"]

    def verify(self, work: Workload, target: str) -> None:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            output = Path(folder, "out.safetensors")
            suite.require(self.attnc("run", *self.job(work, target), "-o", output), "run")
            work.check(work.as_dense(tensorfile.load(output)["o"]))
        self.verified.add((work.name, target))

    def time(self, work: Workload, target: str) -> None:
        if (work.name, target) not in self.verified:
            raise Unmet(NOT_RUN, "its result is not known to be right")
        runs = 1 if self.rehearsal else RUNS
        done = self.attnc("bench", *self.job(work, target), "--json", "--runs", runs)
        ms = json.loads(suite.require(done, "bench"))["median_ms"]
        self.report.ms.setdefault(f"attnc {target}", {})[work.name] = ms

    def peers(self, *words: object) -> subprocess.CompletedProcess:
        if not importlib.util.find_spec("torch"):
            raise Unmet(NOT_APPLICABLE if self.rehearsal else NOT_RUN, "torch is not installed")
        words += ("--rehearse",) * self.rehearsal
        return self.call(sys.executable, HERE / "peers.py", *words, patience=float("inf"))

    def warm_peers(self, kind: str) -> None:
        done = self.peers("--kind", kind)
        if done.returncode:
            raise Unmet(NOT_APPLICABLE, f"the peers are not all compiled: {done.stderr[:300]}")

    def time_peers(self) -> None:
        done = self.peers("--runs", 0 if self.rehearsal else RUNS)
        lines = [json.loads(line) for line in re.findall(r"^\{.*\}$", done.stdout, re.MULTILINE)]
        self.report.machine += {f"torch {line['torch']}" for line in lines}
        for line in lines:
            if "error" in line:
                name = f"{line['peer']} {line['workload']}"
                self.report.stages["peers"].append(Outcome(name, NOT_APPLICABLE, line["error"]))
            else:
                self.report.ms.setdefault(line["peer"], {})[line["workload"]] = line["ms"]
        suite.require(done, "peers.py")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attnc", required=True, help="the attnc binary, built with --release")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the report, in Markdown")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            visit = Visit(args.attnc, args.output, Path(scratch))
            visit.report.write()
        except (OSError, suite.Failure) as error:
            sys.exit(f"cannot start: {error}")
        if not visit.targets:
            sys.exit(f"{visit.gpu.name} is older than sm_80")
        visit.run()
    return int(visit.report.count(FAILED) + visit.report.count(NOT_RUN) > 0)


if __name__ == "__main__":
    sys.exit(main())
