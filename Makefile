.PHONY: build package demo test test-lab test-host quick bench lint openapi

# The binary, at target/release/embercell.
build:
	@bash -c 'source scripts/common.sh && build_embercell'

# The Debian package, under target/.
package:
	@deploy/package

# Submits a task over HTTP, and shows its output and what isolated it.
demo:
	@scripts/demo

# The suite under gVisor, and a part of it on microVMs in the lab.
test: quick
	@tests/run

# All that can run on a microVM, in the lab. `test` runs many of these under gVisor alone.
test-lab:
	@tests/run --on lab ::

# Every test, with microVMs on this machine's own KVM.
test-host: quick
	@tests/run --on gvisor --on host

# For everyday work: the tests that need neither root nor KVM.
quick:
	@bash -c 'source scripts/common.sh && need_packages gcc libc6-dev && need_postgresql'
	cargo test --workspace --locked

# Tasks against bare runtimes, the egress gateway against plain NAT, an import against the usual tools, and scale.
bench:
	@tests/bench/run

lint:
	@scripts/lint

# Writes docs/openapi.json from the routes.
openapi:
	WRITE_OPENAPI=1 cargo test --workspace --locked the_committed_document
