# Every target builds the environments that it needs under .venvs/. Only python3 is assumed.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
TORCH ?= torch
# The build of torch for `make chat`, as uv names it. `auto` picks one for this machine's GPU.
TORCH_BACKEND ?= cpu
NEWEST_PYTHON ?= 3.15
# How many processes run tests. Tests often wait for a server, so there is one more than cores.
JOBS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
ENVS := .venvs
UV := $(ENVS)/uv/bin/uv

# tests/conftest.py groups the tests that share servers and loaded models.
PYTEST = pytest -q --numprocesses $(JOBS) --maxprocesses 8 --dist loadgroup
QUICK := -m "not (extended or full or slow or peers)"
SUITES := test-beside test-light test-lowest test-newest

# Tests start hundreds of processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run chat test test-backends test-versions $(SUITES) test-full test-all test-wheel
.PHONY: lint docs clean

run: $(ENVS)/run/.ready
	exec $(ENVS)/run/bin/tokenlane serve "$(MODEL)" $(ARGS)

chat: $(ENVS)/chat/.ready
	exec $(ENVS)/chat/bin/tokenlane serve "$(MODEL)" --engine local $(ARGS)

# The quick suite. `test-light` is the same with its extended tests.
test: $(ENVS)/light/.ready
	$(ENVS)/light/bin/$(PYTEST) $(QUICK) $(ARGS)

# The tests that use transformers, or whose results could depend on the tokenizer's backend.
NEAR_BACKENDS := tests/tokenizer tests/model tests/reply/formats tests/integrations tests/test_manual.py \
	tests/chat/test_against_transformers.py tests/chat/test_control_tokens.py \
	tests/chat/test_examples.py tests/chat/test_images.py tests/chat/test_long_chats.py \
	tests/chat/test_segment_cache.py tests/pool/test_fork.py tests/pool/test_pool.py \
	tests/diagnosis/test_doctor.py
test-backends: $(ENVS)/beside/.ready
	$(ENVS)/beside/bin/$(PYTEST) $(QUICK) $(NEAR_BACKENDS) $(ARGS)

test-versions: test-lowest test-newest

# The conformance tests and the extended ones take long, and `test-newest` runs them.
test-lowest: export TOKENLANE_TEST_DATA :=
test-lowest: PYTEST += $(QUICK)
NEWEST_MARKS ?= not (full or slow or peers)
test-newest: PYTEST += -m "$(NEWEST_MARKS)"

$(SUITES): test-%: $(ENVS)/%/.ready
	$(ENVS)/$*/bin/$(PYTEST) $(ARGS)

test-full: MARKS := full and not slow
test-all: MARKS := (full or slow) and not peers
test-full test-all: $(ENVS)/full/.ready $(ENVS)/llama
	PATH="$$PATH:$(abspath $(ENVS))/llama/bin" $(ENVS)/full/bin/pytest -q -m "$(MARKS)" $(ARGS)

# It builds the wheel from the source distribution, and installs it in an environment of its own.
test-wheel: $(ENVS)/light/.ready
	$(ENVS)/light/bin/pytest -q -m full tests/test_package.py -k "installed and wheel" $(ARGS)

lint: $(ENVS)/lint/.ready
	$(ENVS)/lint/bin/ruff check .
	$(ENVS)/lint/bin/ruff format --check .
	$(ENVS)/lint/bin/mypy
	$(ENVS)/lint/bin/lint-imports

# The site lands in build/site. A broken link or anchor is an error.
docs: $(ENVS)/docs/.ready
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md LICENSE docs examples build/manual
	PATH="$(abspath $(ENVS))/docs/bin:$$PATH" zensical build --clean --strict

clean:
	rm -rf $(ENVS)

$(UV):
	$(PYTHON) -m venv $(ENVS)/uv
	$(ENVS)/uv/bin/pip install -q uv

# $(call install,PACKAGES[,PYTHON]) fills the environment that holds the target.
define install
	$(UV) venv -q --allow-existing --python $(or $(2),$(ENVS)/uv/bin/python) $(@D)
	$(UV) pip install -q --python $(@D) $(1)
endef

# What a user gets from a plain install.
$(ENVS)/run/.ready: pyproject.toml | $(UV)
	$(call install,-e .)
	touch $@

$(ENVS)/docs/.ready: pyproject.toml | $(UV)
	$(call install,--group docs)
	touch $@

# What the local engine needs. torch is the large part, so its progress is shown. It is the first of
# these that works: a wheel in PIP_FIND_LINKS, uv's build for TORCH_BACKEND, or the default build.
$(ENVS)/chat/.ready: pyproject.toml | $(UV)
	$(call install,-e '.[transformers]' pip)
	@$(@D)/bin/python -m pip install --no-compile --no-index --no-deps '$(TORCH)' > /dev/null 2>&1 \
		|| $(UV) pip install --python $(@D) --torch-backend $(TORCH_BACKEND) '$(TORCH)' \
		|| echo "No $(TORCH_BACKEND) build of torch is in reach. The default one follows," \
			"which on Linux downloads about 3 GB. Press Ctrl+C to stop."
	$(UV) pip install --python $(@D) -e '.[local]' '$(TORCH)'
	touch $@

# tokenizers 1.x, without transformers.
$(ENVS)/light/.ready: pyproject.toml | $(UV)
	$(call install,-e . 'tokenizers>=1' --group test --group makers)
	touch $@

# mypy also reads the types of what the source imports.
$(ENVS)/lint/.ready: pyproject.toml | $(UV)
	$(call install,-e '.[data]' 'tokenizers>=1' --group lint)
	touch $@

# Beside transformers: tokenizers 0.2x and fastokens.
$(ENVS)/beside/.ready: pyproject.toml | $(UV)
	$(call install,-e '.[transformers]' --group test --group makers)
	touch $@

# The lowest version of each dependency that pyproject.toml allows.
$(ENVS)/lowest/.ready: pyproject.toml | $(UV)
	$(UV) pip compile -q --python $(ENVS)/uv/bin/python --resolution lowest-direct --no-deps \
		pyproject.toml > $(@D).txt
	$(call install,-e . --constraints $(@D).txt --group test)
	touch $@

# The newest Python comes through micromamba. Without that, uv finds or downloads it.
$(ENVS)/newest/.ready: pyproject.toml | $(UV) $(ENVS)/python
	$(call install,-e . 'tokenizers>=1' mypy --group test --group makers,$$(ls \
		$(ENVS)/python/bin/python3 2> /dev/null || echo $(NEWEST_PYTHON)))
	touch $@

$(ENVS)/python:
	! command -v micromamba > /dev/null || \
		micromamba create -qy -p $(abspath $@) -c conda-forge python=$(NEWEST_PYTHON)

# torch goes in by pip, which honours PIP_FIND_LINKS and PIP_INDEX_URL for a CPU build.
$(ENVS)/full/.ready: pyproject.toml | $(UV)
	$(call install,-e '.[transformers]' -e '.[ray]' pip --group test --group full)
	$(@D)/bin/python -m pip install -q --no-compile '$(TORCH)' sentence-transformers
	touch $@

# Without micromamba, tests use a llama.cpp on PATH, or skip.
$(ENVS)/llama:
	! command -v micromamba > /dev/null || micromamba create -qy -p $(abspath $@) -c conda-forge 'llama.cpp=*=cpu*'

include benchmarks/bench.mk tests/peers/peers.mk
