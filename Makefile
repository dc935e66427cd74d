.PHONY: demo test test-engines lint bench

demo test test-engines lint bench:
	@ci/$@ $(ARGS)
