# make demo and make test need only Python, make and a C++ compiler; they set up .venv themselves.
# CONTRIBUTING.md describes every target.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
BUILD := build/make
PIP_OPTIONS := --quiet --disable-pip-version-check
PIP := $(BIN)/python -m pip install $(PIP_OPTIONS) --no-warn-conflicts
PYTEST_OPTIONS := -q -n $(JOBS) --dist=worksteal
PYTEST := pytest $(PYTEST_OPTIONS)
export PATH := $(BIN):$(PATH)
# Packages are installed without bytecode, since few of their modules are used. Those that are must
# keep theirs, or each of the tests' many processes would take four times as long to start.
unexport PYTHONDONTWRITEBYTECODE
# The tests' workers fill the cores, so idle threads must not spin.
export OMP_WAIT_POLICY := passive
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)

SOURCES := pyproject.toml CMakeLists.txt \
           $(shell find cmake include src python tests/cpp -type f -not -path '*/__pycache__/*')
CXX_FILES := git ls-files '*.cpp' '*.hpp' '*.cuh'
# Without build isolation, so that the build folder stays valid for the tests and the next build.
BUILD_OPTIONS := --no-build-isolation -C build-dir=$(BUILD) -C cmake.define.SMALT_TESTS=ON
# The NVRTC that the NVIDIA driver supports, if there is a driver.
CUDA_MAJOR = $(shell $(BIN)/python -c "import ctypes as c; v = c.c_int(); \
  c.CDLL('libcuda.so.1').cuDriverGetVersion(c.byref(v)); print(min(v.value // 1000, 13))" 2>/dev/null)
EXTRAS = sklearn$(addprefix $(COMMA)cuda,$(filter 12 13,$(CUDA_MAJOR)))
COMMA := ,

.PHONY: demo test test-cpp test-python lint format reference clean

demo: .venv/installed
	mkdir -p demo
	smalt fit-image -o demo/fitted.png \
	  "$$(python -c 'from sklearn.datasets import images; print(images.__path__[0])')/china.jpg"
	python examples/quantize_colors.py demo/quantized.png

# A SYCL module from an earlier `make test-sycl` is kept up to date.
test: .venv/installed .venv/test-tools $(wildcard .venv/sycl)
	$(MAKE) --no-print-directory -j 2 test-cpp test-python

test-cpp: .venv/installed .venv/test-tools
	MAKEFLAGS= cmake --build $(BUILD) --target smalt_all_tests
	ctest --test-dir $(BUILD) --output-on-failure

# The PyTorch shim is built first, or each of pytest's workers would build it.
test-python: .venv/installed .venv/test-tools
	smalt build-torch
	$(PYTEST)
	$(PYTEST) tests/torch_device

lint: .venv/installed .venv/test-tools .venv/lint-tools
	$(CXX_FILES) | xargs clang-format --dry-run --Werror
	ruff format --check
	ruff check
	cp $(BUILD)/python/bindings/_core.pyi python/smalt/
	mypy
	python cmake/run_clang_tidy.py $(BUILD)

format: .venv/lint-tools
	$(CXX_FILES) | xargs clang-format -i
	ruff format

reference: .venv/installed .venv/test-tools
	python docs/write_reference.py > docs/reference.md

clean:
	rm -rf .venv build demo

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/%-tools: requirements/%.txt | .venv/pyvenv.cfg
	$(PIP) --no-compile -r $<
	touch $@

.venv/test-tools: requirements/test.txt requirements/nerfstudio.txt | .venv/pyvenv.cfg
	$(PIP) --no-compile -r $<
	$(PIP) --no-compile --no-deps -r requirements/nerfstudio.txt
	touch $@

.venv/installed: $(SOURCES) .venv/build-tools
	@echo "Building Smalt, which takes a few minutes the first time"
	$(PIP) $(BUILD_OPTIONS) '.[$(EXTRAS)]'
	touch $@

.SECONDARY:

-include tests/checks.mk
