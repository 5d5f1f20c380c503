# The checks and benchmarks. docs/testing.md says what each one proves.

## Checks. These and "make run" install the Debian packages that they need.
##   make test                            lints, the Rust tests, and tests of both forms in nginx
##   make test-builds                     other versions, Debian, packaging, sanitizers, valgrind
##   make nginx-tests NGINX_TESTS=dir     nginx's own suite: stock against each of FORMS
##   make bench, make parity              benchmarks; FILTER and REPEATS narrow them
##   make soak, make fuzz

FORMS ?= patched module
FILTER ?=
REPEATS ?= 3
SOAK_SECONDS ?= 120
SOAK_RELOADS ?= 200
FUZZ_SECONDS ?= 600
OLDEST_RUST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
ARM64_RUST = 1.94.0

TEST_PACKAGES = g++ git pkg-config openssl procps binutils curl wrk gdb
SUITE_PACKAGES = python3 iproute2 util-linux openssl libio-socket-ssl-perl libcryptx-perl \
	libio-socket-inet6-perl libfcgi-perl libscgi-perl libprotocol-websocket-perl \
	libcache-memcached-perl libgd-perl
# All that nginx-dev and the modules need but nginx itself, which goes only into a private root.
PACKAGING_PACKAGES = build-essential debhelper po-debconf lintian iproute2 util-linux libexpat1-dev \
	libgd-dev libgeoip-dev libperl-dev libxslt1-dev $(DEBIAN_MODULE_PACKAGES)
DEBIAN_MODULE_PACKAGES = libluajit2-5.1-dev libhiredis-dev libpcre3-dev
BENCH_PACKAGES = util-linux libev-dev libuv1-dev libevent-dev liblua5.3-0 libopentracing-c-wrapper0
DEBIAN_MODULES = $(addprefix libnginx-mod-,http-ndk http-lua http-echo http-js nchan rtmp) \
	lua-resty-core lua-resty-lrucache

venv := $(CACHE)/venv
unpacked := $(CACHE)/debian
python = BUILD='$(build)' UNPACKED='$(unpacked)' PYTHONPATH=tests/nginx $(venv)/bin/python
side_crates = $(dir $(wildcard bench/*/Cargo.toml)) fuzz tests/nginx/rust-module
# cargo, for the tree that has been built.
cargo = NGINX_SOURCE_DIR='$(build)/stock' cargo
# $(call other,NAME) is make for another tree, beside this one.
other = $(MAKE) BUILD='$(build)/$(1)' CACHE='$(CACHE)' DYNAMIC_MODULES=
# The tests that depend most on nginx's version.
short_run = PYTEST_ARGS='tests/nginx/test_core.py tests/nginx/test_false_timeouts.py'
# For tests that build the library many times, to check how it is built and installed.
unoptimised = CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16
sanitize = -fsanitize=address,undefined -fno-sanitize=alignment,nonnull-attribute

.PHONY: test test-builds lint test-rust test-nginx test-debug test-versions test-debian test-packaging \
	test-sanitizers test-memory test-valgrind test-oldest-rust test-arm64 nginx-tests soak fuzz bench parity tools

tools test-rust test-oldest-rust nginx-tests: for_tests = yes

test: lint test-rust test-nginx

test-builds: test-debug test-debian test-packaging test-sanitizers test-memory test-oldest-rust test-arm64

tools: packages nginx stock module $(venv)/installed
	@scripts/need $(TEST_PACKAGES)
	@tests/tools/unpack '$(unpacked)' prometheus
ifeq ($(NGINX_VERSION),debian)
	@scripts/need $(DEBIAN_MODULE_PACKAGES)
	@tests/tools/unpack '$(unpacked)' $(DEBIAN_MODULES)
endif

$(venv)/installed: requirements.txt
	@scripts/need python3-venv
	@echo "installing the Python packages of requirements.txt in $(venv)"
	@/usr/bin/python3 -m venv $(venv) && $(venv)/bin/pip install -q -r requirements.txt && touch $@

lint: tools
	cargo fmt --all --check
	$(cargo) clippy -q --locked --workspace --all-targets -- -D warnings
	for crate in $(side_crates); do \
		(cd $$crate && cargo fmt --check && $(cargo) clippy -q --locked -- -D warnings) || exit; done
	$(venv)/bin/ruff format -q --check --no-cache
	$(venv)/bin/ruff check -q --no-cache
	$(venv)/bin/mypy tools bench tests/tools/compare-nginx-tests tests/nginx/soak.py

test-rust: packages stock
	$(cargo) test -q --locked

test-nginx: tools
	$(python) -m pytest -q -n 8 $(PYTEST_ARGS)

# Also the middle version. Debian's build is the one with --with-debug that gets every test.
test-debug:
	$(call other,debug) NGINX_VERSION=1.26.3 CONFIGURE_ARGS=--with-debug test-rust test-nginx $(short_run)
	NGINX_SOURCE_DIR='$(build)/debug/stock' cargo clippy -q --locked --all-targets -- -D warnings

# Not in test-builds: Debian's nginx is this version too.
test-versions:
	$(call other,1.22.1) NGINX_VERSION=1.22.1 test-nginx $(short_run)

test-debian:
	$(call other,debian) NGINX_VERSION=debian test-nginx
	$(MAKE) soak SOAK_SECONDS=10 SOAK_RELOADS=20

test-packaging: tools
	@scripts/need $(PACKAGING_PACKAGES)
	$(unoptimised) CACHE='$(CACHE)' $(python) -m pytest -q tests/packaging $(PYTEST_ARGS)

# nginx frees little at exit, reads unaligned words on purpose, and passes null with a length of 0.
test-sanitizers:
	ASAN_OPTIONS=detect_leaks=0:detect_odr_violation=0 $(call other,sanitizers) \
		CONFIGURE_ARGS="--with-cc-opt='$(sanitize) -DNGX_DEBUG_PALLOC' --with-ld-opt='$(sanitize)'" \
		$(or $(SANITIZED),test-nginx)

# The sanitizers do not see into the Rust side.
test-memory: tools
	@scripts/need valgrind
	$(cargo) test -q --locked --test store --test mistakes \
		--config 'target."cfg(unix)".runner="valgrind -q --error-exitcode=1"'
	$(MAKE) test-valgrind PYTEST_ARGS='tests/nginx/test_sanitizers.py tests/nginx/test_core.py'

test-valgrind: tools
	@scripts/need valgrind
	NGINX_WRAPPER='valgrind -q --read-inline-info=no --suppressions=$(CURDIR)/tests/nginx/valgrind.supp' \
		$(python) -m pytest -q -n 2 $(PYTEST_ARGS)

# rustup is not needed: conda-forge has the toolchains.
$(CACHE)/rust-%:
	micromamba create -q -y -p $@ -c conda-forge rust=$* $(RUST_EXTRAS)

test-oldest-rust: packages stock $(CACHE)/rust-$(OLDEST_RUST)
	PATH='$(CACHE)/rust-$(OLDEST_RUST)/bin':"$$PATH" $(cargo) test -q --locked \
		--target-dir '$(CACHE)/oldest' --config 'target."cfg(unix)".linker="/usr/bin/cc"'

test-arm64: RUST_EXTRAS = rust-std-aarch64-unknown-linux-gnu=$(ARM64_RUST)
test-arm64: packages $(CACHE)/rust-$(ARM64_RUST)
	@scripts/need gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	PATH='$(CACHE)/rust-$(ARM64_RUST)/bin':"$$PATH" SEEDS=0..60 \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='qemu-aarch64 -L /usr/aarch64-linux-gnu' \
		cargo test -q --locked --target aarch64-unknown-linux-gnu

nginx-tests: $(if $(NGINX_TESTS),packages stock $(subst patched,nginx,$(FORMS)))
	@test -n '$(NGINX_TESTS)' || { echo 'usage: make nginx-tests NGINX_TESTS=dir' >&2; exit 2; }
	@scripts/need $(SUITE_PACKAGES)
	@FORMS='$(FORMS)' tests/tools/compare-nginx-tests '$(NGINX_TESTS)' '$(build)' $(FILES)

# On Debian's nginx, for its Lua module.
soak:
	@$(call other,debian) NGINX_VERSION=debian tools
	BUILD='$(build)/debian' UNPACKED='$(unpacked)' $(venv)/bin/python tests/nginx/soak.py \
		--seconds $(SOAK_SECONDS) --reloads $(SOAK_RELOADS)

fuzz: packages
	cargo install -q --locked cargo-fuzz --root '$(CACHE)/tools'
	PATH='$(CACHE)/tools/bin':"$$PATH" cargo fuzz run -O --sanitizer none --no-trace-compares \
		evcore -- -max_total_time=$(FUZZ_SECONDS) -len_control=0

# The Lua cases run on Debian's nginx.
bench parity: tools
ifneq ($(NGINX_VERSION),debian)
	@$(call other,debian) NGINX_VERSION=debian NGINX_SRC= CONFIGURE_ARGS= tools
endif
	@scripts/need $(BENCH_PACKAGES)
	@tests/tools/unpack '$(unpacked)' haproxy
	@$(python) bench/$(if $(filter bench,$@),main,$@).py --filter '$(value FILTER)' --repeats $(REPEATS)
