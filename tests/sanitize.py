"""Runs small cases of every GPU kernel under compute-sanitizer: `make sanitize`."""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

TOOLS = ("memcheck", "racecheck")


def run(tool):
    command = [
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1"),
        *("--kernel-name", "kns=jax_topk", "--report-api-errors", "no"),
        *("--target-processes", "all"),
        *(sys.executable, "-m", "pytest", "-q", "--require-gpu", "-p", "no:cacheprovider"),
        *("-m", "gpu", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"),
        Path(__file__).parent / "core/test_sanitized.py",
    ]
    # Without XLA's pool, every buffer is an allocation of its own, whose ends memcheck knows.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    print(f"{tool}:\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode


if __name__ == "__main__":
    with concurrent.futures.ThreadPoolExecutor() as pool:
        sys.exit(any(list(pool.map(run, TOOLS))))
