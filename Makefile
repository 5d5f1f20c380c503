# README.md describes these targets and variables.

BUILD ?= build
NGINX_VERSION ?= 1.28.3
NGINX_SRC ?=
# Added to the default options. Set NGINX_MODULES to replace those.
CONFIGURE_ARGS ?=
# The same, for the patched tree alone.
EVCORE_ARGS ?=
PREFIX ?=
DESTDIR ?=
PORT ?= 8080

# Every module that nginx-tests can exercise. "?" marks one that not every version has.
NGINX_MODULES ?= --with-compat --with-threads --with-file-aio --with-poll_module --with-select_module \
	$(foreach m,ssl v2 realip addition sub dav flv mp4 gunzip gzip_static auth_request random_index \
		secure_link slice stub_status,--with-http_$(m)_module) \
	'?--with-http_v3_module' --with-mail --with-mail_ssl_module --with-stream \
	$(foreach m,ssl realip ssl_preread,--with-stream_$(m)_module) $(DYNAMIC_MODULES)
# These need further libraries, which the binary itself then does not. Perl's path is taken from
# the prefix only if one is given, so nginx's default is spelled out; a later --prefix wins.
DYNAMIC_MODULES ?= --prefix=/usr/local/nginx --with-perl_modules_path=perl \
	$(foreach m,http_xslt http_image_filter http_geoip stream_geoip http_perl,--with-$(m)_module=dynamic)

build := $(abspath $(BUILD))
# What does not depend on the tree being built: sources, Python packages, compiled crates.
CACHE ?= $(build)/cache
override CACHE := $(abspath $(CACHE))
export CARGO_BUILD_BUILD_DIR ?= $(CACHE)/cargo

BUILD_PACKAGES = gcc libc6-dev patch libclang-dev libpcre2-dev libssl-dev zlib1g-dev libxslt1-dev \
	libgd-dev libgeoip-dev libperl-dev $(if $(filter-out 1.28.3,$(NGINX_VERSION)),dpkg-dev) \
	$(if $(filter debian,$(NGINX_VERSION)),libpcre3-dev)

source = $(or $(NGINX_SRC),$$(scripts/nginx-source $(NGINX_VERSION) $(CACHE)/sources))
modules = $(if $(filter debian,$(NGINX_VERSION)),$(shell scripts/debian-options "$(source)"),$(NGINX_MODULES))
options = $(modules) $(if $(PREFIX),'--prefix=$(PREFIX)') $(CONFIGURE_ARGS)

.PHONY: nginx stock module packages run install header clean
.NOTPARALLEL:

nginx: packages
	@source="$(source)" && scripts/build-nginx patched "$$source" '$(build)/patched' $(options) $(EVCORE_ARGS)

stock: packages
	@source="$(source)" && scripts/build-nginx stock "$$source" '$(build)/stock' $(options)

module: packages
	@source="$(source)" && scripts/build-nginx module "$$source" '$(build)/module' $(options)

packages:
	@scripts/need $(BUILD_PACKAGES)

run: nginx
	@scripts/run-example '$(build)/patched/objs/nginx' $(PORT)

install: nginx
	MAKEFLAGS= $(MAKE) -s -C '$(build)/patched' install DESTDIR='$(if $(DESTDIR),$(abspath $(DESTDIR)))'

header: packages
	UPDATE_HEADER=1 cargo test --test header

clean:
	rm -rf '$(build)/patched' '$(build)/stock' '$(CACHE)' target

include tests/checks.mk
