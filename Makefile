# Each target makes its own virtual environment, and remakes it when what is installed changes.
PYTHON ?= python3
VENV ?= .venv
CPP = $(wildcard $(addprefix tensorflow_lite_py/kernels/backends/cpu/native/,*.h *.cc))
PYTEST = -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo docs test lint parity bench sanitize h100 gpu

demo: $(VENV)/has-examples
	$(VENV)/bin/python examples/recommender.py
	$(VENV)/bin/python examples/feature_crosses.py

docs: $(VENV)/has-docs
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/mkdocs build
	@echo "Open out/site/index.html. To search it, run $(VENV)/bin/mkdocs serve."

# TESTS picks some of them, as in: make test TESTS=tests/kernels
test: $(VENV)/has-test
	$(VENV)/bin/python $(PYTEST) --ignore tests/parity --ignore tests/h100 $(TESTS)

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP)
	$(VENV)/bin/python tensorflow_lite_py/kernels/backends/cpu/_build.py -Werror

parity: $(VENV)/has-parity
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal tests/parity

bench: $(VENV)/has-bench
	$(VENV)/bin/python -m benchmarks $(SUITES)

# The kernels' property tests, on a copy that is built with GCC's AddressSanitizer and UBSan.
# They take the narrowest and the widest vectors.
sanitize: $(VENV)/has-test
	rm -rf out/sanitized && mkdir -p out/sanitized
	cp -r tensorflow_lite_py tests pyproject.toml out/sanitized
	cd out/sanitized && CXX=g++ $(abspath $(VENV))/bin/python tensorflow_lite_py/kernels/backends/cpu/_build.py \
	  -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
	cd out/sanitized && ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	  $(abspath $(VENV))/bin/python $(PYTEST) --capture=sys -k "not (without_library or accelerator or avx2 or threads)" \
	  tests/kernels/test_forms.py tests/kernels/test_serving_forms.py \
	  tests/kernels/test_library.py::test_installing_built_the_library

# Compiles for the card, which it does not need.
h100: $(VENV)/has-h100
	JAX_PLATFORMS=cpu $(VENV)/bin/python $(PYTEST) tests/h100

# Needs an NVIDIA card, and fails without one. If $(PYTHON) has a CUDA JAX, it runs on that, from the
# source tree, and installs nothing. Each part is a target, meant to take under ten minutes.
# To rehearse on a CPU: make gpu GPU_PYTHON=path/to/python PLATFORMS=cpu BATCHES=256
GPU_PYTHON ?= $(shell $(PYTHON) -c 'import jax_plugins, pkgutil; \
  assert any("cuda" in x.name for x in pkgutil.iter_modules(jax_plugins.__path__))' 2>/dev/null \
  && echo $(PYTHON))
PLATFORMS ?= cuda,cpu
OUT ?= out
ON_GPU = JAX_PLATFORMS=$(PLATFORMS) $(or $(GPU_PYTHON),$(VENV)/bin/python)
GPU_TESTS = gpu-kernels gpu-lookups gpu-optimizers gpu-steps gpu-lazy
GPU_TIMINGS = gpu-main gpu-adam gpu-bags gpu-tables
.PHONY: gpu-python $(GPU_TESTS) $(GPU_TIMINGS)

gpu: $(GPU_TESTS) $(GPU_TIMINGS)

gpu-kernels: TESTS = tests/kernels --ignore tests/kernels/test_library.py
gpu-lookups: TESTS = tests/sparse --ignore tests/sparse/test_keys.py
gpu-optimizers: TESTS = tests/optimizers
gpu-steps: TESTS = tests/autodiff/test_row_sparse.py tests/autodiff/test_grad.py
gpu-lazy: TESTS = tests/autodiff/test_lazy_steps.py
$(GPU_TESTS): gpu-python
	$(ON_GPU) $(PYTEST) $(TESTS)

$(GPU_TIMINGS): gpu-%: gpu-python
	$(ON_GPU) -m benchmarks.card $* --out $(OUT) $(if $(BATCHES),--batches $(BATCHES))

gpu-python:
	$(if $(GPU_PYTHON),,$(MAKE) $(VENV)/has-gpu)
	$(ON_GPU) -c 'import jax; print("JAX", jax.__version__, "on", jax.devices()[0].device_kind)'

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# PIP_ARGS goes to pip, as in: make test PIP_ARGS=jax==0.10.2
$(VENV)/has-%: pyproject.toml $(CPP) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]" $(PIP_ARGS)
	touch $@
