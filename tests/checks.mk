# The checks beyond `make test` and `make lint`. The Makefile includes this.
.PHONY: ci test-all test-slow test-ampere test-gpus test-emulator test-sycl check-xmx test-oldest \
        test-newest test-sanitizers test-threads test-aarch64 fuzz test-backend test-packaging

TILES ?= 3x2
FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 120
SITE_PACKAGES = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
TESTED_TARGETS := smalt_tests smalt_backend_cpu smalt_cpu_generic smalt_backend_emu
CONFIGURE = cmake -G Ninja --log-level=ERROR -DSMALT_PYTHON_PATH=$(SITE_PACKAGES)

# What .ci/run runs, several stages at once and the longest first. A second worker would repeat
# pytest's imports and collection, so only the longest stage has any.
ci: SHELL := .ci/timed
ci: WORKERS = 0
test-package: WORKERS = $(JOBS)
ci: test-sycl test-package test-torch test-newest test-oldest test-cpp test-sanitizers lint \
    test-ampere test-emulator

# What .ci/run leaves out, for its time.
test-all: TILES = 1x1 4x4 16x8
test-all: SYCL_CASES = all
test-all: test-slow test-gpus test-emulator test-sycl test-threads test-backend test-packaging \
          test-aarch64

test-slow: shim
	$(PYTEST) --slow -m 'slow and not sycl'
	$(PYTEST) --slow -m slow tests/torch_device

test-ampere: cpp-tests
	$(BUILD)/bin/smalt_cuda_compile_tests --gtest_brief=1 \
	  --gtest_filter='*/sm80-*EveryKernelCompiles/*'

# Every CUDA kernel for every generation of GPU that the installed NVRTC knows.
test-gpus: cpp-tests
	$(BUILD)/bin/smalt_cuda_compile_tests --gtest_brief=1

# The device-generic tests on the emulator. A chip of an odd size finds the most.
test-emulator: test-emulator-python test-emulator-torch_device
test-emulator-%: shim
	for tiles in $(TILES); do \
	  SMALT_EMU_TILES=$$tiles $(PYTEST) -m generic --device=emu tests/$* || exit; \
	done

# Installs DPC++, and fails if there is then no SYCL device. See docs/intel-gpus.md. The module goes
# into a second copy of the package, or every process of the other tests would load SYCL's runtime.
SYCL_SITE := $(CURDIR)/build/sycl
# Without these passes of its code generator, the CPU device compiles a kernel in 60% of the time.
SYCL_SKIPPED := cgp lsr machine-licm machine-sink branch-fold block-placement tail-duplicate \
  early-taildup
ON_SYCL := PYTHONPATH=$(SYCL_SITE) SYCL_CACHE_PERSISTENT=1 \
  CL_CONFIG_LLVM_OPTIONS='-enable-misched=false $(addprefix -disable-,$(SYCL_SKIPPED))'

build/sycl/installed: build/wheel/built | .venv/installed .venv/test-tools
	$(INSTALL) --python .venv --target $(SYCL_SITE) --reinstall --no-deps $(WHEEL)
	touch $@

build/sycl/module: $(filter include/% src/kernels/% src/backends/%,$(SOURCES)) | build/sycl/installed
	$(ON_SYCL) smalt install-sycl
	touch $@

# Each kernel takes seconds to compile for SYCL's CPU device. The sample reaches most of them, and
# its parts share few. SYCL_CASES=all runs every case.
SYCL_CASES ?= sample
SYCL_PYTHON := -m 'generic or sycl' --variations=1
sycl_sample_networks := $(SYCL_PYTHON) tests/python/sycl tests/python/runtime/test_recording.py \
  $(patsubst %,tests/python/networks/test_%.py,derivatives grids mlp model optimizers range shapes)
sycl_sample_kmeans := $(SYCL_PYTHON) \
  $(patsubst %,tests/python/kmeans/test_%.py,codebook exactness filters minibatch seeding)
sycl_sample_torch := -m 'generic and quick' tests/torch_device
sycl_all_networks := -m 'generic or sycl' --slow --ignore=tests/python/kmeans
sycl_all_kmeans := -m 'generic or sycl' --slow tests/python/kmeans
sycl_all_torch := -m generic tests/torch_device

test-sycl: test-sycl-networks test-sycl-kmeans test-sycl-torch
test-sycl-%: build/sycl/installed build/sycl/module shim
	$(ON_SYCL) $(PYTEST) --dist=loadfile --device=sycl $(sycl_$(SYCL_CASES)_$*)

check-xmx: build/sycl/installed build/sycl/module
	$(ON_SYCL) python tests/check_intel_gpus.py

# A quick pass on the oldest and the newest dependencies that the manual promises, each in an
# environment of its own. .venv has the oldest PyTorch of smalt.torch.
test-oldest test-newest: test-%: cpp-tests | build/%/pyvenv.cfg
	$(INSTALL) --python build/$* --upgrade --reinstall-package smalt \
	  -r requirements/$*.txt "$(WHEEL)[torch,sklearn]"
	rm -rf build/$*/nvrtc
	$(INSTALL) --python build/$* --target build/$*/nvrtc -r requirements/nvrtc-$*.txt
	tests/versions/run $* $(BUILD)

build/%/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

# $(call sanitized,FOLDER,FLAGS) builds only what the C++ tests load, and runs them.
define sanitized
	$(CONFIGURE) -B $(1) -DSMALT_TESTS=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(2)"
	MAKEFLAGS= cmake --build $(1) -j $(JOBS) -t $(TESTED_TARGETS)
	SMALT_CPU_ISA=generic SMALT_NUM_THREADS=4 $(1)/bin/smalt_tests --gtest_brief=1
endef
ADDRESS_FLAGS := -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
# GCC 12 misreads the thread-local storage of some loaded modules, and its leak check then crashes.
test-sanitizers: export ASAN_OPTIONS := intercept_tls_get_addr=0

test-sanitizers: .venv/build-tools
	$(call sanitized,build/asan,$(ADDRESS_FLAGS))

test-threads: .venv/build-tools
	$(call sanitized,build/tsan,-O0 -g1 -fsanitize=thread)

# The C++ tests for 64-bit Arm. Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
# A program under qemu cannot start itself again, so the test that would gets its own process.
ARM_TESTS := CXX=aarch64-linux-gnu-g++ \
  qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/bin/smalt_tests --gtest_brief=1
test-aarch64: .venv/build-tools
	$(CONFIGURE) -B build/aarch64 -DSMALT_TESTS=ON -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON \
	  -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest
	cmake --build build/aarch64 -j $(JOBS) -t $(TESTED_TARGETS)
	$(ARM_TESTS) --gtest_filter='-*OnPlainTiles'
	SMALT_CPU_ISA=plain-tiles $(ARM_TESTS) --gtest_filter='*OnPlainTiles'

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
