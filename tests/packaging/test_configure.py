"""What configure accepts and refuses in a user's own tree."""

import pytest

from conftest import sh
from harness import ROOT
from harness import compiler as options

CONFIGURE = f"auto/configure --without-http --with-evcore={ROOT}"


@pytest.fixture
def patched(tree):
    sh(f"cat {ROOT}/nginx-patches/*.patch | patch -p1 --fuzz=0", tree)
    return tree


def test_without_the_flag_a_patched_tree_builds_stock_nginx(patched):
    sh("auto/configure --without-http && make -j2", patched)
    assert "evcore" not in sh("objs/nginx -V; nm objs/nginx; ldd objs/nginx", patched)
    assert " T ngx_event_find_timer" in sh("nm objs/nginx", patched)


def test_a_changed_function_is_named_and_can_be_allowed(patched):
    sh("sed -i 's/ev->timedout = 1;/ev->timedout = 1; ev->ready = 0;/' src/event/ngx_event_timer.c", patched)
    refusal = sh(f"! {CONFIGURE}", patched)
    assert "changed code that ngx-evcore replaces: ngx_event_expire_timers." in refusal
    assert "--with-evcore-allow=ngx_event_expire_timers" in refusal
    assert "although it has changed" in sh(f"{CONFIGURE} --with-evcore-allow=ngx_event_expire_timers", patched)


def test_a_missing_patch_is_named(tree):
    sh(f"patch -p1 --fuzz=0 < {ROOT}/nginx-patches/0001-core.patch", tree)
    assert "0002-quic.patch is not fully applied to src/" in sh(f"! {CONFIGURE}", tree)


def test_another_system_is_refused(patched):
    assert "supports only Linux" in sh(f"! {CONFIGURE} --crossbuild=NetBSD:10:amd64", patched)


def test_make_refuses_what_is_not_an_nginx_tree_or_a_known_version(tmp_path):
    assert "is not an nginx source tree" in sh(f"! make nginx BUILD={tmp_path} NGINX_SRC=/usr", ROOT)
    assert "no source for nginx 0.9" in sh(f"! make nginx BUILD={tmp_path} NGINX_VERSION=0.9", ROOT)


@pytest.mark.parametrize("compiler", ["cc -std=c11 -x c", "c++ -x c++"])
def test_the_header_compiles_alone_and_beside_either_nginxs(compiler):
    check = f"| {compiler} -Wall -Wextra -Werror -fsyntax-only -I{ROOT}/include"
    sh(f"echo '#include <ngx_evcore.h>' {check} -pedantic -")
    source = 'extern "C" {' if "++" in compiler else ""
    source += "".join(f"\n#include <ngx_{name}.h>" for name in ("config", "core", "event", "evcore"))
    source += "\n}" if "++" in compiler else ""
    for flavour in ("stock", "patched"):
        includes = " ".join(option for option in options(flavour) if option.startswith("-I"))
        sh(f"echo '{source}' {check} {includes} -")
