PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST_VENV := .venv-oldest
# The floors of pyproject.toml. Triton 3.6's interpreter cannot run a loop on NumPy 2.4 or newer.
OLDEST := "torch==2.11.*" "triton==3.6.*" "torchvision==0.26.*" "numpy==1.26.*" "matplotlib==3.10.*" "pyarrow==15.*"
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4
FFCV_PACKAGES := g++ pkg-config libopencv-dev libturbojpeg0-dev libgl1 libglib2.0-0
APT := $(if $(filter 0,$(shell id -u)),,sudo -n) env DEBIAN_FRONTEND=noninteractive apt-get -qq

.PHONY: demo test test-extras test-exhaustive test-oldest lint gpu

demo: $(VENV)/installed
	$(BIN)/fastcore-at train --method law --data digits --model resnet8 --epochs 100 --schedule cyclic --out runs/demo
	$(BIN)/fastcore-at eval runs/demo --attacks clean,pgd-50

# The interpreter must be switched on before Triton is imported, so its tests get a process of their own.
test: $(VENV)/installed
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(PYTEST) -m "triton and not gpu and not exhaustive"
	$(PYTEST) -m "not triton and not exhaustive and not extras"

# Real DALI, ffcv and pyautoattack. A test that skips fails the target.
test-extras: $(VENV)/installed-extras
	CUDA_VISIBLE_DEVICES= $(PYTEST) --fail-on-skip -m "(extras or reference) and not gpu and not exhaustive"

test-exhaustive: $(VENV)/installed
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(PYTEST) -m "exhaustive and triton and not gpu"
	$(PYTEST) -m "exhaustive and not triton"

# `make test`, kernel builds included, in an environment of its own.
test-oldest:
	$(MAKE) test VENV=$(OLDEST_VENV) PINS='$(OLDEST)'

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A comparison with an original package fails without it, and does not skip.
test: export FASTCORE_AT_NEEDS_ORIGINALS = 1

# Installs nothing, so that it also runs on a machine with no network.
gpu:
	$(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON)) -m benchmarks gpu $(ARGS)

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	@# It pins an old requests, which it needs only for attacks that we do not compare with.
	$(BIN)/python -m pip install --quiet --no-deps torchattacks==3.5.1
	touch $@

# ffcv is built from source, against OpenCV and TurboJPEG.
$(VENV)/installed-extras: $(VENV)/installed
	pkg-config --exists opencv4 libturbojpeg \
		|| { $(APT) update && $(APT) install --yes --no-install-recommends $(FFCV_PACKAGES); } \
		|| echo "Could not install what ffcv is built with. On Debian or Ubuntu, that is: $(FFCV_PACKAGES)" >&2
	$(BIN)/python -m pip install --quiet --editable ".[dev,dali,ffcv]"
	touch $@
