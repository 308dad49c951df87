#!/usr/bin/env python3
"""Runs the conformance cases through attnc's command line, and compares with float64.

It needs numpy. A pattern is a regular expression over names such as `core/causal_f16`; the groups
are core, programs and serving.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import suite


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--attnc", required=True, help="the attnc binary")
    parser.add_argument("--backend", default="sim", choices=["sim", "cpu", "cuda"])
    parser.add_argument("--target", default="sm_80")
    args = parser.parse_args()

    def attnc(*words: object) -> subprocess.CompletedProcess:
        command = [args.attnc, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)

    def passes(name: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            try:
                case = suite.build(name)
                share = suite.check(case, Path(folder), attnc, args.target, args.backend)
            except (suite.Failure, subprocess.TimeoutExpired) as failure:
                print(f"FAIL  {name}: {failure}\n", end="", flush=True)
                return False
        print(f"ok    {name} ({share:.2f} of the tolerance)\n", end="", flush=True)
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, suite.names(args.patterns)))
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main())
