# Every target installs what it needs into .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# A release, such as 0.10.2, replaces the jax in VENV. The kernels are not built again.
JAX ?= newest
# Likewise for Triton, such as 3.6. pip finds the jax-triton that goes with both.
TRITON ?= newest
DIST ?= dist
BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup

NATIVE := $(shell find common cpu cuda tests/support/native -name '*.h' -o -name '*.cc' -o -name '*.cu*')
BUILD_INPUTS := pyproject.toml CMakeLists.txt cmake/cuda.cmake $(filter-out tests/%,$(NATIVE))

# cuda12 or cuda13, as the driver allows; empty where there is no NVIDIA GPU.
GPU_EXTRA := $(shell $(PYTHON) -I jax_topk/_core/driver.py)
JAX_CUDA := jax-$(or $(GPU_EXTRA),cuda13)
CUTE_EXTRA := $(if $(filter cuda12,$(GPU_EXTRA)),cute-cuda12,cute)

# With a GPU but no toolkit, CUDA 13's compiler comes from NVIDIA's wheels.
ifeq ($(GPU_EXTRA)$(CUDACXX)$(shell command -v nvcc)$(wildcard /usr/local/cuda/bin/nvcc),cuda13)
TOOLKIT := $(abspath $(VENV))/toolkit/nvidia/cu13
WITH_NVCC := CUDACXX=$(TOOLKIT)/bin/nvcc
endif

# The tests compile the Triton and CuTe kernels even without a GPU. Both compilers need Linux.
COMPILERS := $(if $(filter Linux,$(shell uname)),$(VENV)/compilers-$(TRITON))
JAX_INSTALLED := $(VENV)/jax-$(JAX)$(GPU_EXTRA)

.PHONY: demo test test-slow test-gpu test-installs wheel sanitize soak lint format

# The tests' build, where there is one, serves the demo too.
demo: $(or $(wildcard $(VENV)/installed),$(VENV)/installed-for-demo)
	$(BIN)/python -m jax_topk
	$(BIN)/python -m benchmarks.top_k --quick

test: $(VENV)/installed $(COMPILERS)
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/installed $(COMPILERS)
	$(PYTEST) -m slow

test-gpu: $(VENV)/installed $(COMPILERS)
	$(PYTEST) -m gpu --require-gpu

test-installs:
	$(PYTHON) tests/installs.py

# For every GPU that nvcc knows. auditwheel names the oldest glibc that the result runs on.
wheel: | $(BIN)/pip $(TOOLKIT)
	$(BIN)/pip install --quiet auditwheel patchelf
	rm -rf $(VENV)/wheel $(DIST)/jax_topk-*.whl
	$(WITH_NVCC) env -u CUDAARCHS $(BIN)/pip wheel --verbose --no-deps --wheel-dir $(VENV)/wheel \
	  --config-settings cmake.define.JAX_TOPK_CUDA=ON .
	PATH="$(BIN):$$PATH" auditwheel repair --wheel-dir $(DIST) $(VENV)/wheel/*.whl
	$(BIN)/auditwheel show $(DIST)/jax_topk-*.whl

sanitize: $(VENV)/installed $(COMPILERS)
	$(BIN)/python tests/sanitize.py

soak: $(VENV)/installed
	$(BIN)/python -m tests.soak

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# nvcc and CMake look for two names that the wheels leave out.
%/toolkit/nvidia/cu13: | $(BIN)/pip
	$(BIN)/pip install --quiet --target $*/toolkit 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'
	ln -s lib $@/lib64
	ln -s libcudart.so.13 $@/lib/libcudart.so

$(JAX_INSTALLED): | $(BIN)/pip
	rm -f $(VENV)/jax-*
	$(BIN)/pip install --upgrade 'jax[$(GPU_EXTRA)]$(filter-out ==newest,==$(JAX))'
	touch $@

# Naming our extras to pip would build the kernels again, so their requirements are read out. With
# them goes the jax that is there, which none of them may replace.
requirements = $(BIN)/python -c 'import importlib.metadata as m, sys, tomllib; \
  extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
  names = [name for extra in sys.argv[1:] for name in extras[extra] if "jax-topk" not in name]; \
  print(*names, "jax==" + m.version("jax"), sep="\n")'
INSTALL_LISTED := $(BIN)/pip install --requirement /dev/stdin
# Only --verbose shows the compiler's progress.
BUILD := $(WITH_NVCC) $(BIN)/pip install --verbose --no-deps --editable .

$(VENV)/installed: $(BUILD_INPUTS) | $(JAX_INSTALLED) $(TOOLKIT)
	@$(requirements) benchmarks notebooks test lint $(GPU_EXTRA) | $(INSTALL_LISTED)
	$(BUILD) $(PIP_FLAGS)
	touch $@

# Only what this machine can run.
$(VENV)/installed-for-demo: $(BUILD_INPUTS) | $(JAX_INSTALLED) $(TOOLKIT)
	@$(requirements) benchmarks $(GPU_EXTRA) | $(INSTALL_LISTED)
	$(if $(GPU_EXTRA),CUDAARCHS=$(or $(CUDAARCHS),native),CMAKE_ARGS=-DJAX_TOPK_CUDA=OFF) $(BUILD)
	touch $@

# jax-triton imports JAX's CUDA plugin, and the tests compile with its PJRT half, but neither needs
# the gigabytes of libraries behind them. They can be published later than jax; until then, those
# tests skip. The PJRT half stays off the import path, where JAX would look for a GPU and complain.
$(VENV)/compilers-$(TRITON): pyproject.toml $(JAX_INSTALLED) | $(VENV)/installed
	rm -rf $(VENV)/compilers-* $(VENV)/pjrt $(VENV)/oldest-ptxas
	@$(requirements) $(CUTE_EXTRA) cuda13 | grep -v '^jax\[' | $(INSTALL_LISTED) --upgrade \
	  $(filter-out 'triton==newest.*','triton==$(TRITON).*')
	$(BIN)/pip install --no-deps --target $(VENV)/oldest-ptxas 'nvidia-cuda-nvcc-cu12==12.0.*'
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(BIN)/pip install --no-deps $(JAX_CUDA)-plugin==$$version && \
	$(BIN)/pip install --no-deps --target $(VENV)/pjrt $(JAX_CUDA)-pjrt==$$version || \
	$(BIN)/pip uninstall --yes $(JAX_CUDA)-plugin
	touch $@
