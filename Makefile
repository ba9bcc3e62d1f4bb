# Every target installs what it needs into .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# A release, such as 0.10.2, replaces the jax in VENV. The kernels are not built again.
JAX ?= newest
BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup

NATIVE := $(shell find cpu cuda include tests/native -name '*.h' -o -name '*.cc' -o -name '*.cu*')
BUILD_INPUTS := pyproject.toml CMakeLists.txt cmake/cuda.cmake $(filter-out tests/%,$(NATIVE))

# The newest CUDA that the driver runs; empty where there is no NVIDIA GPU.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(DRIVER_CUDA),$(if $(filter 11 12,$(DRIVER_CUDA)),cuda12,cuda13))
comma := ,
EXTRAS := test,lint$(if $(GPU_EXTRA),$(comma)$(GPU_EXTRA))
PLUGIN := jax-$(or $(GPU_EXTRA),cuda13)-plugin
CUTE_EXTRA := $(if $(filter cuda12,$(GPU_EXTRA)),cute-cuda12,cute)

# With a GPU but no toolkit, CUDA 13's compiler comes from NVIDIA's wheels.
ifeq ($(GPU_EXTRA)$(CUDACXX)$(shell command -v nvcc)$(wildcard /usr/local/cuda/bin/nvcc),cuda13)
TOOLKIT := $(abspath $(VENV))/toolkit/nvidia/cu13
endif

# The tests compile the Triton and CuTe kernels even without a GPU. Both compilers need Linux.
COMPILERS := $(if $(filter Linux,$(shell uname)),$(VENV)/compilers)

.PHONY: demo test test-gpu test-installs sanitize soak lint format

demo: $(VENV)/installed
	$(BIN)/python -m jax_topk
	$(BIN)/python -m benchmarks.top_k --quick

test: $(VENV)/installed $(COMPILERS)
	$(PYTEST)

test-gpu: $(VENV)/installed $(COMPILERS)
	$(PYTEST) -m gpu --require-gpu

test-installs:
	$(PYTHON) tests/installs.py

sanitize: $(VENV)/installed $(COMPILERS)
	$(BIN)/python tests/sanitize.py

soak: $(VENV)/installed
	$(BIN)/python tests/soak.py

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

$(VENV)/jax-$(JAX): | $(BIN)/pip
	rm -f $(VENV)/jax-*
	$(BIN)/pip install --quiet --upgrade 'jax[$(GPU_EXTRA)]$(filter-out ==newest,==$(JAX))'
	touch $@

$(VENV)/installed: $(BUILD_INPUTS) | $(VENV)/jax-$(JAX) $(TOOLKIT)
	@echo "Installing JAX and compiling the kernels. This takes a few minutes."
	$(if $(TOOLKIT),CUDACXX=$(TOOLKIT)/bin/nvcc )$(BIN)/pip install --quiet \
	  $(PIP_FLAGS) --editable '.[$(EXTRAS)]'
	touch $@

# Naming our extras would build the kernels again, so their requirements are read out instead.
requirements = $(BIN)/python -c 'import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$1"], sep="\n")'

# jax-triton imports JAX's CUDA plugin, but none of the gigabytes of libraries behind it. The plugin
# can be published later than jax; until then, the tests that need it skip.
$(VENV)/compilers: pyproject.toml $(VENV)/jax-$(JAX) | $(VENV)/installed
	{ $(call requirements,$(CUTE_EXTRA)) && $(call requirements,cuda13) | grep triton; } > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	$(BIN)/pip install --quiet --no-deps $(PLUGIN)==$$( \
	  $(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') || \
	  $(BIN)/pip uninstall --quiet --yes $(PLUGIN)
	touch $@
