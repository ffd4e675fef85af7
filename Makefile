.PHONY: build demo test test-host quick bench lint

# The binary, at target/release/embercell.
build:
	@bash -c 'source scripts/common.sh && build_embercell'

# Submits a task over HTTP, and shows its output and what isolated it.
demo:
	@scripts/demo

# Everything, with microVMs in the lab.
test: quick
	@tests/run

# The same, with microVMs on this machine's own KVM.
test-host: quick
	@tests/run --on gvisor --on host

# For everyday work: the tests that need neither root nor KVM.
quick:
	@bash -c 'source scripts/common.sh && need_packages gcc libc6-dev'
	cargo test --workspace --locked

# Tasks against bare runtimes, the egress gateway against plain NAT, an import against the usual tools, and scale.
bench:
	@tests/bench/run

lint:
	@scripts/lint
