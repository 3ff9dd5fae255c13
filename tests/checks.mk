# The checks beyond `make test` and `make lint`. The Makefile includes this.
.PHONY: test-all test-slow test-gpus test-emulator test-sycl check-xmx test-oldest test-newest \
        test-sanitizers test-threads test-aarch64 fuzz test-backend test-packaging

TILES ?= 3x2
# Each kernel takes seconds to compile for SYCL's CPU device. These files reach most of them.
SYCL_CASES ?= --variations=1 $(addprefix tests/python/,sycl runtime/test_recording.py \
  $(patsubst %,networks/test_%.py,derivatives grids mlp model optimizers range shapes) \
  $(patsubst %,kmeans/test_%.py,codebook exactness filters minibatch seeding))
SYCL_TORCH_CASES ?= -m 'generic and quick'
FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 120
SITE_PACKAGES = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
TESTED_TARGETS := smalt_tests smalt_backend_cpu smalt_cpu_generic smalt_backend_emu
CONFIGURE = cmake -G Ninja --log-level=ERROR -DSMALT_PYTHON_PATH=$(SITE_PACKAGES)

# What .ci/run leaves out, for its time.
test-all: TILES = 1x1 4x4 16x8
test-all: SYCL_CASES = --slow
test-all: SYCL_TORCH_CASES = -m generic
test-all: test-slow test-gpus test-emulator test-sycl test-threads test-backend test-packaging \
          test-aarch64

test-slow: .venv/installed .venv/test-tools
	$(PYTEST) --slow -m 'slow and not sycl'

# Every CUDA kernel for every generation of GPU that the installed NVRTC knows.
test-gpus: .venv/installed .venv/test-tools
	cmake --build $(BUILD) --target smalt_cuda_compile_tests
	$(BUILD)/bin/smalt_cuda_compile_tests --gtest_brief=1

# The device-generic tests on the emulator. A chip of an odd size finds the most.
test-emulator: .venv/installed .venv/test-tools
	smalt build-torch
	for tiles in $(TILES); do for tests in tests/python tests/torch_device; do \
	  SMALT_EMU_TILES=$$tiles $(PYTEST) -m generic --device=emu $$tests || exit; \
	done; done

# Installs DPC++, and fails if there is then no SYCL device. See docs/intel-gpus.md. Much of the time
# goes on compiling kernels, so the workers share what they compile.
test-sycl: export SYCL_CACHE_PERSISTENT = 1
test-sycl: export SYCL_CACHE_DIR = $(CURDIR)/build/sycl-cache
test-sycl: .venv/sycl .venv/test-tools
	smalt build-torch
	$(PYTEST) --dist=loadfile --device=sycl -m 'generic or sycl' $(SYCL_CASES)
	$(PYTEST) --dist=loadfile --device=sycl $(SYCL_TORCH_CASES) tests/torch_device

check-xmx: .venv/sycl
	python tests/check_intel_gpus.py

.venv/sycl: $(filter include/% src/kernels/% src/backends/%,$(SOURCES)) | .venv/installed
	smalt install-sycl
	touch $@

# A quick pass on the oldest and the newest dependencies that the manual promises, each in an
# environment of its own. .venv has the oldest PyTorch of smalt.torch.
test-oldest test-newest: test-%: build/wheel .venv/test-tools
	$(PYTHON) -m venv build/$*
	build/$*/bin/python -m pip install $(PIP_OPTIONS) --no-compile --upgrade \
	  -r requirements/$*.txt "$$(echo build/wheel/*.whl)[torch,sklearn]"
	build/$*/bin/python -m pip install $(PIP_OPTIONS) --force-reinstall --no-deps build/wheel/*.whl
	rm -rf build/$*/nvrtc
	$(PIP) --target build/$*/nvrtc -r requirements/nvrtc-$*.txt
	cmake --build $(BUILD) --target smalt_cuda_compile_tests
	tests/versions/run $* $(BUILD)

build/wheel: .venv/installed
	rm -rf $@
	$(BIN)/python -m pip wheel $(PIP_OPTIONS) $(BUILD_OPTIONS) --no-deps --wheel-dir $@ .

# $(call sanitized,FOLDER,FLAGS) builds only what the C++ tests load, and runs them.
define sanitized
	$(CONFIGURE) -B $(1) -DSMALT_TESTS=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(2)"
	cmake --build $(1) -j $(JOBS) -t $(TESTED_TARGETS)
	SMALT_CPU_ISA=generic SMALT_NUM_THREADS=4 $(1)/bin/smalt_tests --gtest_brief=1
endef
ADDRESS_FLAGS := -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all

test-sanitizers: .venv/build-tools
	$(call sanitized,build/asan,$(ADDRESS_FLAGS))

test-threads: .venv/build-tools
	$(call sanitized,build/tsan,-O0 -g1 -fsanitize=thread)

# The C++ tests for 64-bit Arm. Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
test-aarch64: .venv/build-tools
	$(CONFIGURE) -B build/aarch64 -DSMALT_TESTS=ON -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON \
	  -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest
	cmake --build build/aarch64 -j $(JOBS) -t $(TESTED_TARGETS)
	CXX=aarch64-linux-gnu-g++ \
	  qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/bin/smalt_tests --gtest_brief=1

# Needs clang 16 or later. A finding lands in build/fuzz/; once it is fixed, add it to the corpus.
fuzz: .venv/build-tools
	$(CONFIGURE) -B build/fuzz -DSMALT_FUZZ=ON -DCMAKE_CXX_COMPILER=$(FUZZ_CXX)
	cmake --build build/fuzz -j $(JOBS) -t fuzz_config fuzz_checkpoint fuzz_snapshot
	grep -ohE '"[A-Za-z_][A-Za-z_0-9]+"' -r src/nn | sort -u > build/fuzz/words
	for reader in config checkpoint snapshot; do \
	  mkdir -p build/fuzz/$$reader && SMALT_CPU_ISA=generic SMALT_NUM_THREADS=1 \
	  build/fuzz/tests/fuzz/fuzz_$$reader build/fuzz/$$reader tests/fuzz/corpus/$$reader \
	    -dict=build/fuzz/words -artifact_prefix=build/fuzz/$$reader- -timeout=10 \
	    -malloc_limit_mb=256 -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_funcs=0 \
	    -print_final_stats=1 || exit; \
	done

# The device-generic tests on the example back end, built against the installed package.
test-backend: .venv/installed .venv/test-tools
	cmake -G Ninja -S examples/backend -B build/toy -DCMAKE_PREFIX_PATH=$(SITE_PACKAGES)/smalt
	cmake --build build/toy
	SMALT_BACKEND_PATH=$(CURDIR)/build/toy $(PYTEST) -m generic --device=toy

test-packaging:
	PYTHON=$(PYTHON) tests/packaging/run
