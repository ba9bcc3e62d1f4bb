"""Includes and imports run only downward, as docs/contributing/architecture.md draws them."""

import ast
import re

import pytest

from tests import ROOT

PYTHON_LAYERS = ["_core", "mx", "_select", "_moe", "_search", "_sampling", "_accelerate"]
CUDA_LAYERS = ["arch", "collectives", "select", "ops"]
SOURCES = [
    path.relative_to(ROOT).as_posix()
    for folder in ("common", "cpu", "cuda")
    for path in sorted((ROOT / folder).rglob("*.*"))
]


def may_include(source, header):
    """Both are paths from the repository's root."""
    own, other = source.split("/")[:-1], header.split("/")[:-1]
    if other == ["common"] or own[0] != "cuda" or other[0] != "cuda":
        return other in (["common"], own)
    if own == ["cuda"]:
        return True
    if other[1:2] == ["ops"]:
        return own[:3] == other[:3]
    return CUDA_LAYERS.index(other[1]) <= CUDA_LAYERS.index(own[1])


def includes(source):
    for name in re.findall(r'#include "(?!xla/)(.*)"', (ROOT / source).read_text()):
        folders = (ROOT / source).parent, ROOT / "cuda", ROOT
        found = next(folder / name for folder in folders if (folder / name).exists())
        yield found.resolve().relative_to(ROOT.resolve()).as_posix()


def test_includes_run_downward():
    pairs = [(source, header) for source in SOURCES for header in includes(source)]
    assert len(pairs) > len(SOURCES)
    assert [pair for pair in pairs if not may_include(*pair)] == []


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("common/keys.h", "cuda/arch/sizes.h"),
        ("cpu/select.cc", "cuda/arch/sizes.h"),
        ("cuda/arch/stream.h", "cpu/workers.h"),
        ("cuda/arch/stream.h", "cuda/collectives/warp.cuh"),
        ("cuda/select/row.cuh", "cuda/ops/top_k/top_k.h"),
        ("cuda/ops/route/route.cu", "cuda/ops/top_k/top_k.h"),
    ],
)
def test_other_includes_would_be_caught(source, header):
    assert not may_include(source, header)


def test_common_holds_only_what_the_cpu_needs():
    reached = {source for source in SOURCES if source.startswith("cpu/")}
    while more := {header for source in reached for header in includes(source)} - reached:
        reached |= more
    assert {source for source in SOURCES if source.startswith("common/")} <= reached


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", PYTHON_LAYERS)
def test_imports_run_downward(layer):
    allowed = [["jax_topk", name] for name in PYTHON_LAYERS[: PYTHON_LAYERS.index(layer) + 1]]
    names = {name for path in (ROOT / "jax_topk" / layer).rglob("*.py") for name in imports(path)}
    ours = [name for name in names if name.split(".")[0] == "jax_topk"]
    assert ours
    assert [name for name in ours if name.split(".")[:2] not in allowed] == []


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("jax_topk/*/__init__.py")} == {*PYTHON_LAYERS}
    assert {path.name for path in (ROOT / "cuda").iterdir() if path.is_dir()} == {*CUDA_LAYERS}
