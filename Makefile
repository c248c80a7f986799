# Every target does all that it needs on a fresh clone. docs/development.md describes them.
PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
OLD_BIN := .venv-py38/bin
OLD_GCC := $(CURDIR)/$(OLD_BIN)/x86_64-conda-linux-gnu
OLDEST_HF := 5.4.0
OLDEST_TRITON := 3.6.0
# The versions of torch on which compiling and exporting are checked. Each lives in TORCH_ENVS-2.7.
TORCHES := 2.4 2.6 2.7 2.10
TORCH ?= 2.7
TORCH_ENVS ?= .venv-torch
# Each test process gets one core; the tests of threading choose their own thread counts.
PYTEST := -m pytest -q -n auto --maxprocesses 8 $(ARGS)
ONE_THREAD := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
# Many containers set it, and every process that the tests start would compile all its imports again.
unexport PYTHONDONTWRITEBYTECODE
# These compile GPU kernels, graphs or C++, start many processes, or download a model.
SLOW := tests/cuda/test_compilation.py tests/compile/test_fullgraph.py tests/ipu/test_build.py \
	tests/hf/test_pretrained.py tests/models/test_transformers_models.py \
	tests/serving/test_export.py tests/ipu/test_check_ipu.py tests/hf/test_standard_loaders.py \
	tests/ipu/test_memory.py tests/flex/test_compiled.py tests/models/test_distillation_texts.py \
	tests/models/test_distillation_torchrun.py tests/models/test_distributed.py \
	tests/models/test_export.py tests/compile/test_selection.py tests/compile/test_graph_breaks.py \
	tests/compile/test_layers.py tests/hf/test_compiled.py tests/hf/test_export.py \
	tests/ranks/test_distributed_attention.py
NATIVE := setup.py $(shell find custom_ops/core custom_ops/cpu custom_ops/onnxruntime -name '*.?pp')
INSTALL := POPSPARSE_DEVELOP=1 PIP_DISABLE_PIP_VERSION_CHECK=1

.PHONY: demo bench test test-slow test-py38 test-torch test-torch-all test-hf-oldest test-triton-oldest sweep \
	test-optimum test-onnxruntime test-cuda test-ipu test-emulated test-package test-clang sanitize wheel docs lint format clean

demo bench: .venv/built
	$(BIN)/popsparse $@ $(ARGS)

test: .venv/built .venv/tools
	$(ONE_THREAD) $(BIN)/python $(PYTEST) $(addprefix --ignore=,$(SLOW))

test-slow: .venv/built .venv/tools
	$(ONE_THREAD) $(BIN)/python $(PYTEST) --dist loadfile $(SLOW)

test-py38: .venv-py38/built
	$(ONE_THREAD) $(OLD_BIN)/python $(PYTEST)

# The native module does not link to libtorch, so the one that is built in the tree serves.
# conda-forge's Inductor finds its headers through CONDA_PREFIX. WITHOUT names tests to leave out.
test-torch: .venv/built $(TORCH_ENVS)-$(TORCH)/installed
	export CONDA_PREFIX="$(abspath $(TORCH_ENVS)-$(TORCH))" PYTHONPATH="$(CURDIR)" $(ONE_THREAD) && \
		"$$CONDA_PREFIX/bin/python" $(PYTEST) \
		-k '(compil or export or torch_internals) $(WITHOUT:%=and not %)' tests/compile tests/models \
		tests/formats/test_compiled.py tests/flex/test_compiled.py tests/test_torch_internals.py tests/test_transforms.py

test-torch-all:
	for version in $(TORCHES); do $(MAKE) test-torch TORCH=$$version || exit; done

# The oldest transformers that the `hf` extra allows lies in front of the environment's own. Its
# huggingface_hub lacks the pytest plugin that the newer one announces.
test-hf-oldest: .venv/built .venv/hf-oldest/installed
	export PYTHONPATH="$(CURDIR)/.venv/hf-oldest" $(ONE_THREAD) && \
		$(BIN)/python -c 'import transformers; assert transformers.__version__ == "$(OLDEST_HF)"' && \
		$(BIN)/python $(PYTEST) -p no:huggingface_hub tests/hf --ignore tests/hf/test_pretrained.py

# Only for an H100, whose code differs most between versions. One process compiles each kernel once.
test-triton-oldest: .venv/built .venv/triton-oldest/installed
	export PYTHONPATH="$(CURDIR)/.venv/triton-oldest" $(ONE_THREAD) && \
		$(BIN)/python -c 'import triton; assert triton.__version__ == "$(OLDEST_TRITON)"' && \
		$(BIN)/python -m pytest -q tests/cuda/test_compilation.py -k 90 $(ARGS)

# optimum-graphcore's transformers lies in front of the environment, whose other tests need version 5.
test-optimum: .venv-py38/built .venv-py38/optimum/installed
	export PYTHONPATH="$(CURDIR)/.venv-py38/optimum" $(ONE_THREAD) && \
		$(OLD_BIN)/python -c 'import optimum, transformers; assert transformers.__version__ == "4.29.2"' && \
		$(OLD_BIN)/python $(PYTEST) tests/transformers4

# Our declarations against onnxruntime's own header, and the C++ example.
test-onnxruntime: .venv/built .venv/tools .venv-onnxruntime/installed
	ONNXRUNTIME_CPP="$(CURDIR)/.venv-onnxruntime" $(ONE_THREAD) \
		$(BIN)/python -m pytest -q tests/serving/test_cpp.py $(ARGS)

sweep: .venv/built .venv/tools
	$(ONE_THREAD) PYTHONPATH=tests $(BIN)/python -m hf.sweep $(ARGS)

# PopTorch comes from the SDK, so this one uses the environment that is active.
test-ipu:
	$(PYTHON) -c 'import poptorch'
	$(PYTHON) -m pip install -q -r requirements-dev.txt
	$(INSTALL) $(PYTHON) -m pip install -q --no-build-isolation --no-deps -e .
	$(PYTHON) -m pytest -q --targets ipu_model tests/ops tests/ipu/test_models.py \
		tests/ipu/test_fused_attention.py tests/ipu/test_passes.py $(ARGS)

test-cuda: .venv/built .venv/tools
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/python $(PYTEST) --targets cuda,portable_cuda

# Built from the sdist. auditwheel gives it the oldest manylinux tag that this system's C library allows.
wheel: .venv/tools
	rm -rf dist build/wheel
	$(BIN)/python -m build -q --outdir build/wheel
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test-package: wheel
	bash .ci/check-package $(BIN)/python

docs: .venv/built .venv/tools
	$(BIN)/mkdocs build --strict -q

lint: .venv/built .venv/tools .venv-actionlint/bin/actionlint
	PATH="$(CURDIR)/.venv-actionlint/bin:$$PATH" actionlint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.cpp' '*.hpp' '*.h')

format: .venv/tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $$(git ls-files '*.cpp' '*.hpp' '*.h')

clean:
	rm -rf build dist *.egg-info popsparse_py/*.so .venv/built .venv-py38/built

# Environments

.venv/base:
	$(PYTHON) -m venv .venv
	$(INSTALL) $(BIN)/pip install -q -c requirements-dev.txt torch numpy tabulate tqdm pybind11 setuptools
	touch $@

.venv/tools: .venv/base requirements-dev.txt
	$(INSTALL) $(BIN)/pip install -q -r requirements-dev.txt
	touch $@

# With its own `kernels`, since it would import the environment's and fail.
.venv/hf-oldest/installed: .venv/tools
	rm -rf $(@D)
	$(INSTALL) $(BIN)/pip install -q --target $(@D) 'transformers[kernels]==$(OLDEST_HF)'
	touch $@

.venv/triton-oldest/installed: .venv/tools
	rm -rf $(@D)
	$(INSTALL) $(BIN)/pip install -q --no-deps --target $(@D) 'triton==$(OLDEST_TRITON)'
	touch $@

.venv-onnxruntime/installed:
	$(CONDA) create -q -y -p "$(abspath $(@D))" -c conda-forge onnxruntime-cpp
	touch $@

.venv-actionlint/bin/actionlint:
	$(CONDA) create -q -y -p "$(CURDIR)/.venv-actionlint" -c conda-forge actionlint shellcheck

# With the Python version of .venv, for which the native module is built.
$(TORCH_ENVS)-%/installed: | .venv/base
	test -x "$(@D)/bin/python" || $(CONDA) create -q -y -p "$(abspath $(@D))" -c conda-forge \
		"python=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')" \
		'pytorch=$*.*=cpu*' numpy pip
	$(INSTALL) $(@D)/bin/python -m pip install -q --no-compile hypothesis onnxruntime onnxscript \
		pytest pytest-xdist safetensors tabulate tqdm
	touch $@

.venv-py38/tools: requirements-dev.txt
	test -x "$(OLD_GCC)-g++" || $(CONDA) create -q -y -p "$(CURDIR)/.venv-py38" -c conda-forge \
		python=3.8 'pytorch=2.0.*=cpu*' numpy pip gxx_linux-64=9
	$(INSTALL) $(OLD_BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@

# Without their dependencies, which would bring another torch.
.venv-py38/optimum/installed: .venv-py38/tools
	rm -rf $(@D)
	$(INSTALL) $(OLD_BIN)/python -m pip install -q --target $(@D) transformers==4.29.2 psutil \
		sentencepiece typeguard
	$(INSTALL) $(OLD_BIN)/python -m pip install -q --no-deps --target $(@D) optimum-graphcore==0.7.1 \
		optimum==1.6.1 peft==0.3.0 accelerate==0.19.0
	touch $@

.venv-py38/built test-py38 test-optimum: export CC := $(OLD_GCC)-gcc
.venv-py38/built test-py38 test-optimum: export CXX := $(OLD_GCC)-g++
# Both write the one library for onnxruntime. GCC 9's has fewer instruction sets, so the other follows it.
.venv/built: .venv/base
.venv-py38/built: .venv-py38/tools
.venv/built .venv-py38/built: $(NATIVE) pyproject.toml
	$(INSTALL) $(@D)/bin/python -m pip install -q --no-build-isolation --no-deps -e .
	rm -f .venv/built && touch $@

# Other builds of the kernels, each tested in a copy of the package: with Clang, and under
# AddressSanitizer and UndefinedBehaviorSanitizer

KERNEL_TESTS := --targets cpu tests/cpu tests/ops tests/selection tests/layouts/test_sub_block_mask.py \
	tests/test_torch_features.py tests/serving/test_operators.py \
	tests/serving/test_damaged_models.py tests/flex --ignore tests/flex/test_compiled.py

build/clang/built: SETTINGS := CC=clang CXX=clang++
build/sanitize/built: SETTINGS := POPSPARSE_SANITIZE=1
build/clang/built build/sanitize/built: $(NATIVE) .venv/tools
	$(INSTALL) $(SETTINGS) $(BIN)/python setup.py -q build_ext -f -b $(@D)/lib -t $(@D)/temp
	touch $@

define copy_package
	rm -rf $(<D)/tree && mkdir $(<D)/tree
	cp -r popsparse_py tests pyproject.toml $(<D)/tree
	cp $(<D)/lib/popsparse_py/*.so $(<D)/tree/popsparse_py
endef

test-clang: build/clang/built
	$(copy_package)
	cd $(<D)/tree && $(ONE_THREAD) "$(CURDIR)/$(BIN)/python" $(PYTEST) $(KERNEL_TESTS)

sanitize: build/sanitize/built
	$(copy_package)
	cd $(<D)/tree && $(ONE_THREAD) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		"$(CURDIR)/$(BIN)/python" $(PYTEST) --capture=sys $(KERNEL_TESTS)

# The kernels on processors that this x86-64 machine emulates: Arm, with and without its dot
# products, and one without AVX

CHECK_FLAGS := -std=c++17 -O2 -fopenmp -Wall -Wextra -Werror -Wno-psabi
CHECK_SOURCES := tests/native/check_kernels.cpp custom_ops/cpu/runtime.cpp
ARM_OBJECTS := $(addprefix build/aarch64/,neon/kernels.o neon/int8.o neondot/int8.o neonbf16/bfloat16.o)
ARM_neondot := -march=armv8.2-a+dotprod
ARM_neonbf16 := -march=armv8.2-a+bf16

build/aarch64/%.o: $(NATIVE)
	mkdir -p $(@D)
	aarch64-linux-gnu-g++ $(CHECK_FLAGS) -ffp-contract=$(if $(filter int8,$(*F)),off,fast) $(ARM_$(*D)) \
		-DPOPSPARSE_ISA=$(*D) -DPOPSPARSE_VECTOR_BYTES=16 -c custom_ops/cpu/$(*F).cpp -o $@

build/check-aarch64: $(ARM_OBJECTS) $(CHECK_SOURCES)
	aarch64-linux-gnu-g++ $(CHECK_FLAGS) $^ -o $@

# Linked from the package's own objects, to show that no AVX code leaks into the baseline.
build/check-x86_64: $(NATIVE) $(CHECK_SOURCES) .venv/base
	$(BIN)/python setup.py -q build_ext -f -b build/x86_64 -t build/x86_64
	$(CXX) $(CHECK_FLAGS) $(CHECK_SOURCES) build/x86_64/baseline/custom_ops/cpu/*.o \
		build/x86_64/avx*/custom_ops/cpu/*.o -o $@

test-emulated: build/check-aarch64 build/check-x86_64
	qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu build/check-aarch64 neonbf16 neondot neon
	qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu build/check-aarch64 neon
	qemu-x86_64 -cpu Nehalem build/check-x86_64 baseline
