PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4
FFCV_PACKAGES := g++ pkg-config libopencv-dev libturbojpeg0-dev libgl1 libglib2.0-0
APT := $(if $(filter 0,$(shell id -u)),,sudo -n) env DEBIAN_FRONTEND=noninteractive apt-get -qq

.PHONY: demo test test-extras test-exhaustive lint gpu

demo: .venv/installed
	$(BIN)/fastcore-at train --method law --data digits --model resnet8 --epochs 100 --schedule cyclic --out runs/demo
	$(BIN)/fastcore-at eval runs/demo --attacks clean,pgd-50

# The interpreter must be switched on before Triton is imported, so its tests get a process of their own.
test: .venv/installed
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(PYTEST) -m "triton and not gpu and not exhaustive"
	$(PYTEST) -m "not triton and not exhaustive and not extras"

# Real DALI, ffcv and pyautoattack. A test that skips fails the target.
test-extras: .venv/installed-extras
	CUDA_VISIBLE_DEVICES= $(PYTEST) --fail-on-skip -m "(extras or reference) and not gpu and not exhaustive"

test-exhaustive: .venv/installed
	$(PYTEST) -m exhaustive

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A comparison with an original package fails without it, and does not skip.
test: export FASTCORE_AT_NEEDS_ORIGINALS = 1

# Installs nothing, so that it also runs on a machine with no network.
gpu:
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) -m benchmarks gpu $(ARGS)

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@# It pins an old requests, which it needs only for attacks that we do not compare with.
	$(BIN)/python -m pip install --quiet --no-deps torchattacks==3.5.1
	touch $@

# ffcv is built from source, against OpenCV and TurboJPEG.
.venv/installed-extras: .venv/installed
	pkg-config --exists opencv4 libturbojpeg \
		|| { $(APT) update && $(APT) install --yes --no-install-recommends $(FFCV_PACKAGES); } \
		|| echo "Could not install what ffcv is built with. On Debian or Ubuntu, that is: $(FFCV_PACKAGES)" >&2
	$(BIN)/python -m pip install --quiet --editable ".[dev,dali,ffcv]"
	touch $@
