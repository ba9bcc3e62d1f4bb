"""Runs small cases of every GPU kernel under compute-sanitizer: `make sanitize`."""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

TOOLS = ("memcheck", "racecheck")
ROOT = Path(__file__).parent.parent
PYTEST = (sys.executable, "-m", "pytest", "-q", "--require-gpu", "-p", "no:cacheprovider")


def cases():
    command = [*PYTEST, "--collect-only", "-m", "gpu", "tests/core/test_sanitized.py"]
    listing = subprocess.check_output(command, cwd=ROOT, text=True)
    return [line for line in listing.splitlines() if "::" in line]


def run(tool, share):
    command = [
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1"),
        *("--kernel-name", "kns=jax_topk", "--report-api-errors", "no"),
        *("--target-processes", "application-only", *PYTEST, *share),
    ]
    # Without XLA's pool, every buffer is an allocation of its own, whose ends memcheck knows.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    result = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    print(f"{tool}:\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode


if __name__ == "__main__":
    # One racecheck over several worker processes stalls, so each share gets a sanitizer of its own.
    names, shares = cases(), min(8, os.cpu_count())
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = [pool.submit(run, tool, names[i::shares]) for tool in TOOLS for i in range(shares)]
    sys.exit(any(done.result() for done in runs))
