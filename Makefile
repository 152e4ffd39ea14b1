# Every target sets up what it needs in a local virtual environment.
#
#   make bench [ARGS="--op softmax"]   the benchmark, on the GPU if there is one
#   make test [ARGS="-k softmax"]      the C++ and Python tests
#   make fuzz [FUZZ_SECONDS=600]       the source, IR and TTIR parsers under libFuzzer; needs clang++
#   make races                         the C++ tests of the runtime under ThreadSanitizer
#   make lint                          formatting, clang-tidy, ruff and mypy
#   make format                        fixes the formatting

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/release
FUZZ_BUILD ?= build/fuzz
RACES_BUILD ?= build/races
FUZZ_SECONDS ?= 600
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)

export PATH := $(abspath $(VENV))/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

bin := $(VENV)/bin
tidy := clang-tidy --quiet
cxx_files := $(shell find examples include src python tests -name '*.cpp' -o -name '*.h' -o -name '*.cuh' 2>/dev/null)
build_inputs := CMakeLists.txt python/CMakeLists.txt $(wildcard cmake/*) \
                $(filter-out tests/% examples/%,$(cxx_files))

.PHONY: bench test races fuzz fuzz-source fuzz-ir fuzz-ttir lint format install configure-tests clean
.NOTPARALLEL:

bench: install
	$(bin)/deuteron bench $(ARGS)

# Idle OpenMP threads of one test process must not spin on the cores that the others need.
# Only a run of all the tests can tell whether each diagnostic is provoked.
test: configure-tests
	$(bin)/cmake --build $(BUILD) --target deuteron_tests
	$(BUILD)/deuteron_tests --gtest_brief=1
	DEUTERON_TEST_BUILD=$(abspath $(BUILD)) OMP_WAIT_POLICY=passive \
	  PYTHONPATH=tests/frontend$${PYTHONPATH:+:$$PYTHONPATH} $(bin)/pytest \
	  --numprocesses=$(JOBS) --maxprocesses=8 $(or $(ARGS),-p diagnostic_coverage)

races: $(VENV)/tools
	$(bin)/cmake -S . -B $(RACES_BUILD) -G Ninja -DCMAKE_BUILD_TYPE=None -DDEUTERON_PYTHON=OFF \
	  -DDEUTERON_TESTS=ON -DCMAKE_CXX_FLAGS=-fsanitize=thread
	$(bin)/cmake --build $(RACES_BUILD) --target deuteron_tests
	$(RACES_BUILD)/deuteron_tests --gtest_brief=1 \
	  --gtest_filter='Cache.*:PublicApi.*:SpecializationTable.*:SystemCompiler.*'

fuzz: fuzz-source fuzz-ir fuzz-ttir

# New inputs and findings go to $(FUZZ_BUILD). Once its fault is fixed, a finding joins the corpus.
fuzz-source fuzz-ir fuzz-ttir: fuzz-%: $(VENV)/tools
	$(bin)/cmake -S . -B $(FUZZ_BUILD) -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DDEUTERON_FUZZ=ON \
	  -DDEUTERON_PYTHON=OFF
	$(bin)/cmake --build $(FUZZ_BUILD) --target fuzz_$*
	mkdir -p $(FUZZ_BUILD)/$*
	$(FUZZ_BUILD)/tests/fuzz/fuzz_$* -max_total_time=$(FUZZ_SECONDS) -max_len=$(if $(filter ttir,$*),8192,2048) -timeout=60 \
	  -dict=tests/fuzz/$*.dict -artifact_prefix=$(FUZZ_BUILD)/$*- $(FUZZ_BUILD)/$* \
	  tests/fuzz/corpus/$* $(if $(filter ttir,$*),tests/triton/fixtures)

lint: configure-tests
	clang-format --dry-run --Werror $(cxx_files)
	$(bin)/ruff format --check
	$(bin)/ruff check
	$(bin)/mypy
	echo $(filter-out examples/%,$(filter %.cpp,$(cxx_files))) | xargs -n 1 -P $(JOBS) $(tidy) -p $(BUILD)
	$(bin)/deuteron export deuteron.ops:gemm --arg 'f32[8,8]' --arg 'f32[8,8]' -o $(BUILD)/exported
	$(bin)/deuteron export deuteron.ops:softmax --arg 'f32[8,8]' -o $(BUILD)/exported
	$(tidy) $(filter examples/%,$(cxx_files)) -- -std=c++17 -Iinclude -I$(BUILD)/exported

format: install
	clang-format -i $(cxx_files)
	$(bin)/ruff format

install: $(VENV)/installed

# The tests link the library that the package was built from, so the C++ is compiled once.
configure-tests: install
	$(bin)/cmake -S . -B $(BUILD) -DDEUTERON_TESTS=ON

clean:
	rm -rf $(BUILD) $(FUZZ_BUILD) $(RACES_BUILD) $(VENV)

$(VENV)/tools: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	  "Deuteron needs Python 3.11 or later: run make PYTHON=/path/to/python")'
	$(PYTHON) -m venv $(VENV)
	$(bin)/pip install --quiet --upgrade cmake nanobind ninja scikit-build-core
	touch $@

$(VENV)/installed: $(VENV)/tools $(build_inputs)
	@echo "Building Deuteron and installing PyTorch; the first time, this takes some minutes."
	$(bin)/pip install --no-build-isolation --config-settings=build-dir=$(BUILD) --editable '.[dev]'
	touch $@
