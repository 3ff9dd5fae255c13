# make demo and make test need only Python, make and a C++ compiler; they set up .venv themselves.
# CONTRIBUTING.md describes every target.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
BUILD := build/make
# uv unpacks PyTorch's gigabytes several times sooner than pip, and only once for all environments.
INSTALL := uv pip install --quiet --config-file .venv/uv.toml
export UV_HTTP_TIMEOUT ?= 180
export UV_LOCK_TIMEOUT ?= 3600
export UV_SYSTEM_CERTS ?= 1
WORKERS = $(JOBS)
PYTEST = pytest -q -n $(WORKERS) --dist=worksteal
export PATH := $(BIN):$(PATH)
# Packages are installed without bytecode, since few of their modules are used. Those that are must
# keep theirs, or each of the tests' many processes would take four times as long to start.
unexport PYTHONDONTWRITEBYTECODE
# The tests' workers fill the cores, so idle threads must not spin.
export OMP_WAIT_POLICY := passive
export OPENBLAS_THREAD_TIMEOUT := 4
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CCACHE_BASEDIR ?= $(CURDIR)

SOURCES := pyproject.toml CMakeLists.txt \
           $(shell find cmake include src python tests/cpp -type f -not -name '*.py[ci]')
CXX_FILES := git ls-files '*.cpp' '*.hpp' '*.cuh'
WHEEL := $$(echo build/wheel/*.whl)
# The NVRTC that the NVIDIA driver supports, if there is a driver.
CUDA_MAJOR = $(shell $(BIN)/python -c "import ctypes as c; v = c.c_int(); \
  c.CDLL('libcuda.so.1').cuDriverGetVersion(c.byref(v)); print(min(v.value // 1000, 13))" 2>/dev/null)
EXTRAS = sklearn$(addprefix $(COMMA)cuda,$(filter 12 13,$(CUDA_MAJOR)))
COMMA := ,

.PHONY: demo test cpp-tests shim test-cpp test-package test-torch lint lint-cpp lint-python format \
        reference clean

demo: .venv/installed
	mkdir -p demo
	smalt fit-image -o demo/fitted.png \
	  "$$(python -c 'from sklearn.datasets import images; print(images.__path__[0])')/china.jpg"
	python examples/quantize_colors.py demo/quantized.png

test:
	$(MAKE) --no-print-directory -j 2 test-cpp test-package test-torch

cpp-tests: build/wheel/built .venv/test-tools
	MAKEFLAGS= cmake --build $(BUILD) --target smalt_all_tests

# Built once here, or each of pytest's workers would build it.
shim: .venv/installed .venv/test-tools
	smalt build-torch

test-cpp: cpp-tests
	ctest --test-dir $(BUILD) --output-on-failure

test-package: shim
	$(PYTEST)

test-torch: shim
	$(PYTEST) tests/torch_device

lint: lint-python lint-cpp

lint-cpp: build/wheel/built .venv/test-tools .venv/lint-tools
	$(CXX_FILES) | xargs clang-format --dry-run --Werror
	python cmake/run_clang_tidy.py $(BUILD)

lint-python: .venv/installed .venv/test-tools .venv/lint-tools
	ruff format --check
	ruff check
	cp $(BUILD)/python/bindings/_core.pyi python/smalt/
	mypy

format: .venv/lint-tools
	$(CXX_FILES) | xargs clang-format -i
	ruff format

reference: .venv/installed .venv/test-tools
	python docs/write_reference.py > docs/reference.md

clean:
	rm -rf .venv build demo

# uv does not read pip's configuration, so it is told of pip's package index.
.venv/uv.toml: requirements/uv.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r $<
	$(BIN)/python -m pip config list | sed -n 's/^[^=]*\.index-url=/index-url=/p' | head -n 1 > $@

.venv/%-tools: requirements/%.txt | .venv/uv.toml
	$(INSTALL) --python .venv -r $<
	touch $@

# After the build's tools, so that installing overlaps the build instead of delaying it.
.venv/test-tools: requirements/test.txt requirements/nerfstudio.txt | .venv/build-tools
	$(INSTALL) --python .venv -r $<
	$(INSTALL) --python .venv --no-deps -r requirements/nerfstudio.txt
	touch $@

# Without build isolation, so that the build folder stays valid for the tests and the next build.
build/wheel/built: $(SOURCES) .venv/build-tools
	@echo "Building Smalt, which takes a few minutes the first time"
	rm -rf $(@D)
	MAKEFLAGS= $(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps \
	  --no-build-isolation -C build-dir=$(BUILD) -C cmake.define.SMALT_TESTS=ON --wheel-dir $(@D) .
	touch $@

.venv/installed: build/wheel/built
	$(INSTALL) --python .venv --reinstall-package smalt "$(WHEEL)[$(EXTRAS)]"
	touch $@

-include tests/checks.mk
