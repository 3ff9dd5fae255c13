# The checks that need builds of their own. The Makefile includes this.
.PHONY: test-sanitizers test-threads fuzz test-backend test-packaging

JOBS ?= $(shell nproc)
FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 120
SITE_PACKAGES = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
CONFIGURE = cmake -G Ninja --log-level=ERROR -DSMALT_PYTHON_PATH=$(SITE_PACKAGES)

# $(call sanitized,FOLDER,FLAGS) builds only what the C++ tests load, and runs them.
define sanitized
	$(CONFIGURE) -B $(1) -DSMALT_TESTS=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(2)"
	cmake --build $(1) -j $(JOBS) -t smalt_tests smalt_backend_cpu smalt_cpu_generic smalt_backend_emu
	SMALT_CPU_ISA=generic SMALT_NUM_THREADS=4 $(1)/bin/smalt_tests --gtest_brief=1
endef
ADDRESS_FLAGS := -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all

test-sanitizers: .venv/build-tools
	$(call sanitized,build/asan,$(ADDRESS_FLAGS))

test-threads: .venv/build-tools
	$(call sanitized,build/tsan,-O0 -g1 -fsanitize=thread)

# Needs clang 16 or later. A finding lands in build/fuzz/; once it is fixed, add it to the corpus.
fuzz: .venv/build-tools
	$(CONFIGURE) -B build/fuzz -DSMALT_FUZZ=ON -DCMAKE_CXX_COMPILER=$(FUZZ_CXX)
	cmake --build build/fuzz -j $(JOBS) -t fuzz_config fuzz_checkpoint fuzz_snapshot
	grep -ohE '"[A-Za-z_][A-Za-z_0-9]+"' src/nn/*.cpp | sort -u > build/fuzz/words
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
	SMALT_BACKEND_PATH=$(CURDIR)/build/toy pytest -q -m generic --device=toy

test-packaging:
	PYTHON=$(PYTHON) tests/packaging/run
