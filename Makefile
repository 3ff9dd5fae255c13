# make demo and make test need only Python, make and a C++ compiler; they set up .venv themselves.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
BUILD := build/make
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
export PATH := $(BIN):$(PATH)

SOURCES := pyproject.toml CMakeLists.txt \
           $(shell find cmake include src python tests/cpp -type f -not -path '*/__pycache__/*')
# The NVRTC that the NVIDIA driver supports, if there is a driver.
CUDA_MAJOR = $(shell $(BIN)/python -c "import ctypes as c; v = c.c_int(); \
  c.CDLL('libcuda.so.1').cuDriverGetVersion(c.byref(v)); print(min(v.value // 1000, 13))" 2>/dev/null)
EXTRAS = sklearn$(addprefix $(COMMA)cuda,$(filter 12 13,$(CUDA_MAJOR)))
COMMA := ,

.PHONY: demo test test-emulator test-sycl check-xmx lint format clean

demo: .venv/installed
	mkdir -p demo
	smalt fit-image -o demo/fitted.png \
	  "$$(python -c 'from sklearn.datasets import images; print(images.__path__[0])')/china.jpg"
	python examples/quantize_colors.py demo/quantized.png

# A SYCL module from an earlier `make test-sycl` is kept up to date.
test: .venv/installed .venv/test-tools $(wildcard .venv/sycl)
	cmake --build $(BUILD) --target smalt_all_tests
	ctest --test-dir $(BUILD) --output-on-failure
	pytest
	pytest tests/torch_device

# The device-generic tests on the smallest and a large emulated chip, and on an uneven one.
test-emulator: .venv/installed .venv/test-tools
	for tiles in 1x1 3x2 16x8; do for tests in tests/python tests/torch_device; do \
	  SMALT_EMU_TILES=$$tiles pytest -q -m generic --device=emu $$tests || exit; \
	done; done

# Installs DPC++, and fails if there is then no SYCL device. See docs/intel-gpus.md. Much of the time
# goes on compiling kernels, on one thread, so two processes share the tests and what they compile.
test-sycl: .venv/sycl .venv/test-tools
	smalt build-torch
	for tests in tests/python tests/torch_device; do \
	  SYCL_CACHE_PERSISTENT=1 SYCL_CACHE_DIR=$(CURDIR)/build/sycl-cache \
	  pytest -q -n 2 --dist=loadfile -m 'generic or sycl' --device=sycl $$tests || exit; \
	done

check-xmx: .venv/sycl
	python tests/check_intel_gpus.py

lint: .venv/installed .venv/test-tools .venv/lint-tools
	git ls-files '*.cpp' '*.hpp' | xargs clang-format --dry-run --Werror
	ruff format --check
	ruff check
	cp $(BUILD)/python/bindings/_core.pyi python/smalt/
	mypy
	python cmake/run_clang_tidy.py $(BUILD)

format: .venv/lint-tools
	git ls-files '*.cpp' '*.hpp' | xargs clang-format -i
	ruff format

clean:
	rm -rf .venv build demo

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/%-tools: requirements/%.txt | .venv/pyvenv.cfg
	$(PIP) --no-compile -r $<
	touch $@

# Without build isolation, so that the build folder stays valid for the tests and the next build.
.venv/installed: $(SOURCES) .venv/build-tools
	@echo "Building Smalt, which takes a few minutes the first time"
	$(PIP) --no-build-isolation -C build-dir=$(BUILD) -C cmake.define.SMALT_TESTS=ON '.[$(EXTRAS)]'
	touch $@

.venv/sycl: .venv/installed
	smalt install-sycl
	touch $@

.SECONDARY:

-include tests/checks.mk
