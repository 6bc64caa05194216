.PHONY: bench

bench: $(ENVS)/light/.ready $(ENVS)/beside/.ready
	$(ENVS)/light/bin/python -m benchmarks --model "$(MODEL)" $(ONLY)
