.PHONY: bench

bench: $(ENVS)/light/.ready $(ENVS)/beside/.ready $(ENVS)/vllm-rs/vllm-rs
	$(ENVS)/light/bin/python -m benchmarks --model "$(MODEL)" $(ONLY)

# vLLM's wheel holds its Rust front end as a program that needs nothing else.
$(ENVS)/vllm-rs/vllm-rs: RELEASE := 0.36.0
$(ENVS)/%/vllm-rs: | $(UV)
	$(ENVS)/uv/bin/pip download -q --no-deps --only-binary :all: --dest $(@D) vllm==$(RELEASE)
	$(PYTHON) -c "import glob, sys, zipfile; \
	  wheel = zipfile.ZipFile(glob.glob('$(@D)/*.whl')[0]); \
	  sys.stdout.buffer.write(wheel.read('vllm/vllm-rs'))" > $@.part
	chmod +x $@.part && mv $@.part $@ && rm $(@D)/*.whl
