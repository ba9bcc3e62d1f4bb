"""Installs the package as users do, each time into a new environment outside the checkout.

Needs nvcc, git and a package index, but no GPU. The git cases install the last commit.
"""

import argparse
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("wheel", "sdist", "git")
CASES = ("contents", *(f"{s}-{nvcc}-nvcc" for s in SOURCES for nvcc in ("without", "with")), "fix")

JOB = """
import json, warnings
import jax, numpy as np
import jax_topk

def lower(platform, function, *arrays):
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()

logits = jax.random.normal(jax.random.key(0), (64, 151936))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for ours, theirs in zip(jax_topk.top_k(logits, 50), jax.lax.top_k(logits, 50)):
        np.testing.assert_array_equal(ours, theirs)
    kernels = [
        platform
        for platform in ("cpu", "cuda")
        if "@jax_topk_top_k" in lower(platform, lambda x: jax_topk.top_k(x, 8), logits)
    ]
    lower("cuda", jax_topk.max_over_ranks, logits)
    native = [str(warning.message) for warning in caught]
    caught.clear()
    lower("cuda", jax_topk.mx.quantize, logits)
    lower("cuda", jax_topk.reduce_grouped, logits, np.zeros((4, 2), "int32"))
    triton = [str(warning.message) for warning in caught]
print(json.dumps({"kernels": kernels, "native": native, "triton": triton}))
"""


def expect(condition, seen):
    if not condition:
        sys.exit(f"FAILED at line {sys._getframe(1).f_lineno}: {seen}")


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    expect(result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}")
    return result.stdout


def build_environment(has_nvcc):
    ours = ("CUDACXX", "CUDAARCHS", "CUDA_HOME", "CUDA_PATH", "CMAKE_ARGS", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    if has_nvcc:
        return env | {"CUDAARCHS": "90-real"}
    folders = env["PATH"].split(os.pathsep)
    env["PATH"] = os.pathsep.join(f for f in folders if not Path(f, "nvcc").exists())
    # CMake also looks in standard folders that are not on PATH.
    hidden = [f for f in (*folders, "/usr/local/cuda/bin") if Path(f, "nvcc").exists()]
    return env | {"CMAKE_ARGS": f"-DCMAKE_IGNORE_PATH={';'.join(hidden)}"}


class Environment:
    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.folder = folder

    def python(self, *arguments, cwd=None, env=None):
        return run(self.folder / "bin/python", *arguments, cwd=cwd or self.folder, env=env)

    def install(self, *arguments, env=None):
        self.python("-m", "pip", "install", *arguments, env=env)

    def job(self, cwd=None):
        return json.loads(self.python("-c", JOB, cwd=cwd))


def expect_one(warnings, *phrases):
    expect(len(warnings) == 1 and all(phrase in warnings[0] for phrase in phrases), warnings)


def expect_working(environment, has_nvcc):
    report = environment.python("-m", "jax_topk")
    expect("(cpu): self-check passed" in report, report)
    job = environment.job()
    expect(job["kernels"] == (["cpu", "cuda"] if has_nvcc else ["cpu"]), job)
    if has_nvcc:
        expect(job["native"] == [], job)
    else:
        expect_one(job["native"], "CUDA kernels are not built", "put nvcc", "pip install")
    expect_one(job["triton"], "jax-triton cannot be imported", "cuda12 or cuda13 extra")
    return report


def expect_every_architecture(report):
    """Machine code runs on later GPUs of its generation, and PTX on later generations."""
    built = re.search(r"cuda kernels: nvcc \S+ for (.*)", report)[1].split()
    numbers = [int(name.removesuffix("-real")) for name in built]
    for gpu in map(int, re.findall(r"\d+", run("nvcc", "--list-gpu-code", cwd=ROOT))):
        expect(gpu < 75 or any(gpu // 10 * 10 <= number <= gpu for number in numbers), (gpu, built))
    expect(str(max(numbers)) in built, f"no PTX in {built}")


class Installs:
    def __init__(self, folder):
        self.folder = folder
        self.builder = Environment(folder / "builder")
        self.builder.install("build")

    @functools.cached_property
    def sdist(self):
        self.builder.python("-m", "build", "--sdist", "--outdir", self.folder, ROOT)
        return next(self.folder.glob("*.tar.gz"))

    def wheel(self, has_nvcc):
        output = self.folder / f"wheel-{has_nvcc}"
        if not output.exists():
            # Building beside the newest jaxlib must still use the oldest one's headers.
            self.builder.install("jax")
            env = build_environment(has_nvcc)
            if has_nvcc:
                settings = f"VENV={self.builder.folder}", f"DIST={output}"
                run("make", "wheel", *settings, cwd=ROOT, env=env)
            else:
                self.builder.python("-m", "pip", "wheel", "--no-deps", "-w", output, ROOT, env=env)
        (wheel,) = output.iterdir()
        expect(not has_nvcc or "-manylinux_" in wheel.name, wheel)
        return wheel

    def contents(self):
        tracked = set(run("git", "ls-files", cwd=ROOT).splitlines())
        with tarfile.open(self.sdist) as archive:
            names = {name.partition("/")[2] for name in archive.getnames()} - {"PKG-INFO"}
        expect(names == tracked, f"only in one of git and the sdist: {names ^ tracked}")
        with zipfile.ZipFile(self.wheel(has_nvcc=False)) as archive:
            names = {name for name in archive.namelist() if ".dist-info/" not in name}
        odd = names ^ {name for name in tracked if name.startswith("jax_topk/")}
        expect(len(odd) == 1 and re.fullmatch(r"jax_topk/_core/_cpu\..*so", *odd), odd)

    def install(self, environment, source, has_nvcc):
        env = build_environment(has_nvcc)
        if source == "wheel":
            oldest = re.search(r'"jax>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
            no_compilers = env | {"PATH": ""}
            environment.install(self.wheel(has_nvcc), f"jax=={oldest}", env=no_compilers)
        else:
            target = self.sdist if source == "sdist" else f"git+{ROOT.as_uri()}"
            environment.install(target, env=env)
        report = expect_working(environment, has_nvcc)
        if source == "wheel" and has_nvcc:
            expect_every_architecture(report)
        print(*report.splitlines()[:3], sep="\n")

    def fix(self, environment):
        """Meets each warning about the native kernels, and does what it says."""
        environment.install(self.wheel(has_nvcc=False))
        shutil.unpack_archive(self.sdist, self.folder / "sources")
        (sources,) = (self.folder / "sources").iterdir()
        cpu, cuda = environment.job(cwd=sources)["native"]
        expect_one([cpu], "CPU kernels are not built", str(sources), "another folder")
        expect_one([cuda], "CUDA kernels are not built", str(sources), "another folder")
        (warning,) = environment.job()["native"]
        command = re.search("`(.*) SOURCE`", warning)[1]
        environment.python("-m", *shlex.split(command), self.sdist, env=build_environment(True))
        expect_working(environment, has_nvcc=True)

    def check(self, case):
        if case == "contents":
            return self.contents()
        environment = Environment(self.folder / case)
        if case == "fix":
            self.fix(environment)
        else:
            self.install(environment, case.split("-")[0], has_nvcc="-with-" in case)
        shutil.rmtree(environment.folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default, all")
    cases = parser.parse_args().cases or CASES
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        installs = Installs(Path(folder).resolve())
        for case in cases:
            start = time.monotonic()
            installs.check(case)
            print(f"{case}: passed in {time.monotonic() - start:.0f} s\n", flush=True)


if __name__ == "__main__":
    main()
