#!/usr/bin/env python3
"""Assembles every example for every target with each ptxas that pip has installed.

It fails on an error, on any warning or performance note, and on a spill in a program whose head
dimension is 64 or 128.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90a")
# Their head dimensions are 256 and 576, where the result alone takes half of the registers.
MAY_SPILL = ("gemma2", "gemma3", "deepseek_mla")


def assemblers() -> list[Path]:
    """ptxas 12 and ptxas 13."""
    found = {p.resolve() for root in sys.path for p in Path(root).glob("nvidia/*/bin/ptxas")}
    if len(found) < 2:
        sys.exit("this needs ptxas 12 and 13: pip install nvidia-cuda-nvcc-cu12 nvidia-cuda-nvcc")
    return sorted(found)


def faults(attnc: str, source: Path, target: str, tools: list[Path]) -> list[str]:
    """What is wrong with one example's machine code."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "out.ptx"), Path(folder, "out.cubin")
        subprocess.run([attnc, "compile", source, "-o", ptx, "--target", target], check=True)
        for ptxas in tools:
            command = [str(word) for word in (ptxas, "-v", f"-arch={target}", ptx, "-o", cubin)]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            lines = re.findall(r".*(?:warning|error|fatal|\(C75).*", done.stderr)
            if source.stem not in MAY_SPILL:
                lines += re.findall(r"\w+\n.* [1-9]\d* bytes spill stores", done.stderr)
            if done.returncode and not lines:
                lines = [f"exit status {done.returncode}"]
            place = f"{source.name}, {target}, {ptxas.parents[1].name}"
            found += [f"{place}: {' '.join(line.split())}" for line in lines]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attnc", required=True, help="the attnc binary")
    parser.add_argument("--target", action="append", choices=TARGETS, help="default: all")
    parser.add_argument("sources", nargs="*", type=Path, help="default: the examples")
    args = parser.parse_args()
    sources, tools = args.sources or sorted(EXAMPLES.glob("*.attn")), assemblers()
    jobs = list(itertools.product(sources, args.target or TARGETS))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda job: faults(args.attnc, job[0], job[1], tools), jobs)
        found = list(itertools.chain.from_iterable(results))
    print(*found, f"{len(jobs)} modules, {len(tools)} assemblers, {len(found)} faults", sep="\n")
    return int(bool(found) or not jobs)


if __name__ == "__main__":
    sys.exit(main())
