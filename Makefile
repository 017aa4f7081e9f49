# Each target installs what it needs into a virtual environment in this folder.
#
#   make demo       simulate a granular scene and write demo.png
#   make test       the tests; GPU_COMPILE=1 also compiles the kernels for an H100 (Linux, 700 MB, no GPU needed)
#                   TORCH=torch==2.13.0 also installs PyTorch and runs the tests that need it
#                   ISA=AVX2 or ISA=SSE4_2 compiles for narrower vectors than this processor's
#   make validate   the slow tests; after `make .venv-aarch64` they include the kernels on Arm, under qemu-user
#   make test-gpu   the GPU back ends against the CPU's results, and
#   make bench-gpu  their speed. These two install nothing and use PYTHON as it is; REHEARSE=1 needs no GPU
#   make gpu-report registers, spills and shared memory of the kernels; needs no GPU
#   make docs       write docs/reference from the docstrings
#   make lint       ruff and mypy
#   make bench      the table of speed targets; or other benchmarks: BENCH="floors gas"
#   make clean      remove the environments and caches
#
# PYTHON=python3.12 picks the interpreter, and JAX='jax==0.11.2' the JAX version, for a new VENV=folder.

PYTHON ?= python3
JAX ?= jax
VENV ?= .venv
GPU_COMPILE ?= $(CI)
TORCH ?=
PYTEST_ARGS ?=
BENCH ?= targets

# Without cuDNN, JAX's CUDA plugin logs an error at start-up. So it gets an environment of its own, which
# the demo and the benchmarks never use, and there JAX is told to run on the CPU.
ifeq ($(GPU_COMPILE),)
DEV_VENV := $(VENV)
DEV_EXTRAS := dev
else
DEV_VENV := $(VENV)-gpu-compile
DEV_EXTRAS := dev,gpu-compile
DEV_ENV := JAX_PLATFORMS=cpu
endif
DEV := $(DEV_VENV)/has-dev
PYTEST := $(DEV_ENV) $(if $(ISA),XLA_FLAGS=--xla_cpu_max_isa=$(ISA)) \
    REQUIRE_TORCH=$(TORCH) $(DEV_VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-gpu bench-gpu gpu-report validate lint docs bench clean
.DELETE_ON_ERROR:
.NOTPARALLEL:

demo: $(VENV)/has-base
	$(VENV)/bin/pallas-sim demo

test: $(DEV)
	$(if $(TORCH),$(DEV_VENV)/bin/python -m pip install --quiet --disable-pip-version-check '$(TORCH)')
	$(PYTEST) $(PYTEST_ARGS)

# myo-sim asks for an older MuJoCo than ours, but its models need nothing else.
validate: $(DEV_VENV)/has-validate
	$(DEV_VENV)/bin/uv pip install --quiet --system-certs --python $(DEV_VENV) --no-deps myo-sim
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-gpu:
	$(if $(REHEARSE),JAX_PLATFORMS=cpu,REQUIRE_GPU=1) XLA_PYTHON_CLIENT_PREALLOCATE=false \
	    $(PYTHON) -m tests.kernels.gpu.ladder $(if $(REHEARSE),--rehearse) $(PYTEST_ARGS)

bench-gpu:
	$(if $(REHEARSE),JAX_PLATFORMS=cpu) $(PYTHON) bench/gpu/speed.py $(if $(REHEARSE),--rehearse)

gpu-report:
	$(MAKE) GPU_COMPILE=1 $(VENV)-gpu-compile/has-dev
	JAX_PLATFORMS=cpu $(VENV)-gpu-compile/bin/python bench/gpu/report.py

lint: $(DEV)
	$(DEV_VENV)/bin/ruff check .
	$(DEV_VENV)/bin/ruff format --check .
	$(DEV_VENV)/bin/mypy

docs: $(DEV)
	$(DEV_VENV)/bin/python docs/make_reference.py

bench: $(VENV)/has-bench
	@status=0; for name in $(basename $(notdir $(BENCH))); do \
	    module=$$(find bench -name "$$name.py" | sed 's/\.py$$//; s|/|.|g'); \
	    echo; echo "== $${module:-there is no benchmark named $$name}"; \
	    [ -n "$$module" ] && $(VENV)/bin/python -m $$module || status=1; \
	done; exit $$status

clean:
	rm -rf .venv .venv-* .mypy_cache .pytest_cache .ruff_cache .hypothesis demo.png

# Python and JAX for Arm. Needs micromamba; the emulator needs Debian's qemu-user and libc6-arm64-cross.
.venv-aarch64: $(VENV)/bin/uv pyproject.toml
	micromamba create --yes --quiet --platform linux-aarch64 --prefix $(CURDIR)/$@ --channel conda-forge python=3.12
	$(VENV)/bin/uv pip install --quiet --system-certs --python $(VENV) --python-version 3.12 \
	    --python-platform aarch64-manylinux_2_28 --target $@/lib/python3.12/site-packages -r pyproject.toml pytest

%/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "Python 3.11 or later is needed; name one with make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --disable-pip-version-check uv

# uv installs many times faster than pip, but it ignores pip's settings, such as a mirror: hence the fall-back.
$(VENV)/has-base: PROJECT = .
$(VENV)/has-bench: PROJECT = .[bench]
$(DEV): PROJECT = .[$(DEV_EXTRAS)]
$(DEV_VENV)/has-validate: PROJECT = .[$(DEV_EXTRAS),validate]
$(VENV)/has-base $(VENV)/has-bench: $(VENV)/bin/uv
$(DEV) $(DEV_VENV)/has-validate: $(DEV_VENV)/bin/uv
$(VENV)/has-base $(VENV)/has-bench $(DEV) $(DEV_VENV)/has-validate: pyproject.toml
	@echo "Installing $(PROJECT) into $(@D)"
	@$(@D)/bin/uv pip install --quiet --compile-bytecode --system-certs --python $(@D) --editable '$(PROJECT)' '$(JAX)' || \
	    $(@D)/bin/python -m pip install --quiet --editable '$(PROJECT)' '$(JAX)'
	@touch $@
