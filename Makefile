# "make help" prints the lines that start with two hashes. docs/installing.md has the details.

## Building
##   make module NGINX=/usr/sbin/nginx    the dynamic module, for an installed nginx
##   make deb                             the same as a Debian package, built on nginx-dev
##   make install NGINX_SRC=dir           a patched nginx, from your source
##   make run                             a patched nginx that serves the example on PORT
##   make nginx, make stock               BUILD/patched/objs/nginx, BUILD/stock/objs/nginx
##   make module                          BUILD/module/ngx_evcore_module.so, for that stock nginx
##   make header                          include/ngx_evcore.h, from the Rust source
##   make clean
##
## Variables. Paths count from the directory that make runs in.
##   NGINX_SRC         your nginx source, which is built with nginx's default options
##   NGINX_VERSION     without it, a source for tests: 1.28.3, 1.26.3, 1.22.1 or debian
##   CONFIGURE_ARGS    more options for nginx's configure
##   EVCORE_ARGS       the same, for the patched tree alone
##   PREFIX, DESTDIR   where to install
##   BUILD             where to build
##

BUILD ?= build
NGINX_VERSION ?= 1.28.3
PORT ?= 8080

# nginx would take it for a list of inherited sockets.
unexport NGINX

# Every module that nginx-tests can exercise. "?" marks one that not every version has.
TEST_MODULES = --with-compat --with-threads --with-file-aio --with-poll_module --with-select_module \
	$(foreach m,ssl v2 realip addition sub dav flv mp4 gunzip gzip_static auth_request random_index \
		secure_link slice stub_status,--with-http_$(m)_module) \
	'?--with-http_v3_module' --with-mail --with-mail_ssl_module --with-stream \
	$(foreach m,ssl realip ssl_preread,--with-stream_$(m)_module) $(DYNAMIC_MODULES)
# These need further libraries, which the binary itself then does not. Perl's path is taken from
# the prefix only if one is given, so nginx's default is spelled out; a later --prefix wins.
DYNAMIC_MODULES ?= --prefix=/usr/local/nginx --with-perl_modules_path=perl \
	$(foreach m,http_xslt http_image_filter http_geoip stream_geoip http_perl,--with-$(m)_module=dynamic)
DEBIAN_OPTIONS = $(shell tests/tools/debian-options "$(source)")

# The sources that are downloaded are for tests. tests/checks.mk sets this for the user's too.
for_tests = $(if $(NGINX_SRC),,yes)
debian = $(if $(NGINX_SRC),,$(filter debian,$(NGINX_VERSION)))
NGINX_MODULES ?= $(if $(debian),$(DEBIAN_OPTIONS),$(if $(for_tests),$(TEST_MODULES)))

build := $(abspath $(BUILD))
# What does not depend on the tree being built: sources, Python packages, compiled crates.
CACHE ?= $(build)/cache
override CACHE := $(abspath $(CACHE))
export CARGO_BUILD_BUILD_DIR ?= $(CACHE)/cargo

source = $(or $(NGINX_SRC),$$(scripts/nginx-source $(NGINX_VERSION) '$(CACHE)/sources'))
options = $(NGINX_MODULES) $(if $(PREFIX),'--prefix=$(PREFIX)') $(CONFIGURE_ARGS)

BUILD_PACKAGES = gcc libc6-dev patch libclang-dev libpcre2-dev libssl-dev zlib1g-dev \
	$(if $(NGINX_SRC),,$(if $(filter-out 1.28.3,$(NGINX_VERSION)),dpkg-dev)) \
	$(if $(debian),libpcre3-dev libxslt1-dev libgd-dev libgeoip-dev libperl-dev,$(module_packages))
module_packages = $(call if_built,xslt,libxslt1-dev) $(call if_built,image_filter,libgd-dev) \
	$(call if_built,geoip,libgeoip-dev) $(call if_built,perl,libperl-dev)
if_built = $(if $(findstring _$(1)_module,$(options)),$(2))

# $(call tree,FLAVOUR) builds BUILD/FLAVOUR.
tree = source="$(source)" && scripts/build-nginx $(1) "$$source" '$(build)/$(1)' $(options)
or_suggest = || { scripts/need --suggest $(1); exit 1; }

.PHONY: nginx stock module deb packages run install named-source header clean help
.NOTPARALLEL:

nginx:
	@$(call tree,patched) $(EVCORE_ARGS) $(call or_suggest,$(BUILD_PACKAGES))

stock:
	@$(call tree,stock) $(call or_suggest,$(BUILD_PACKAGES))

module:
ifeq ($(NGINX),)
	@$(call tree,module) $(call or_suggest,$(BUILD_PACKAGES))
else
	@scripts/build-module-for '$(NGINX)' '$(NGINX_SRC)' '$(build)/module' '$(CACHE)/sources' \
		$(CONFIGURE_ARGS) $(call or_suggest,gcc libc6-dev libclang-dev libpcre2-dev libssl-dev zlib1g-dev)
endif

deb:
	@scripts/build-deb '$(build)' $(call or_suggest,build-essential libclang-dev nginx-dev)

packages:
	@scripts/need $(BUILD_PACKAGES)

run: packages nginx
	@scripts/run-example '$(build)/patched/objs/nginx' $(PORT)

install: named-source nginx
	MAKEFLAGS= $(MAKE) -s -C '$(build)/patched' install DESTDIR='$(if $(DESTDIR),$(abspath $(DESTDIR)))'

named-source:
	@test -n '$(NGINX_SRC)' || { echo 'make install needs your nginx source: add NGINX_SRC=dir' >&2; exit 2; }

header:
	UPDATE_HEADER=1 cargo test --test header

clean:
	rm -rf $(foreach part,patched stock module deb,'$(build)/$(part)') '$(build)'/libnginx-mod-evcore*.deb \
		'$(CACHE)' target

help:
	@sed -n 's/^## \{0,1\}//p' $(MAKEFILE_LIST)

include tests/checks.mk
