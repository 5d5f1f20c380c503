"""What configure accepts and refuses in a user's own tree."""

import re

import pytest

from conftest import script, sh, source
from harness import ROOT
from harness import compiler as options

CONFIGURE = f"auto/configure --without-http --with-evcore={ROOT}"
CONFIGURE_MODULE = f"auto/configure --without-http --add-dynamic-module={ROOT}"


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
    assert "changed code that ngx-evcore replaces or relies on: ngx_event_expire_timers." in refusal
    assert "--with-evcore-allow=ngx_event_expire_timers" in refusal
    assert "although it has changed" in sh(f"{CONFIGURE} --with-evcore-allow=ngx_event_expire_timers", patched)


def test_a_change_to_what_the_module_relies_on_is_named_and_can_be_allowed(tree):
    changes = {
        "ngx_rbtree_insert": ("core/ngx_rbtree.c", "s/tree->insert(/ngx_rbtree_insert_value(/"),
        "ngx_rbtree_delete": ("core/ngx_rbtree.c", "s/if (red) {/if (0) {/"),
        "ngx_epoll_init": ("event/modules/ngx_epoll_module.c", "s/ep = epoll_create(/dup(0); &/"),
        "ngx_event_accept": ("event/ngx_event_accept.c", "s/} while (ev->available)/} while (1)/"),
        "ngx_worker_process_cycle": ("os/unix/ngx_process_cycle.c", "s/ngx_event_no_timers_left()/NGX_OK/"),
    }
    for file, change in changes.values():
        sh(f"sed -i '{change}' src/{file}", tree)
    # This is in a function that is looked at, but in no part that matters.
    sh("grep -q 'recvmsg() failed' src/event/ngx_event_udp.c && sed -i 's/() failed/() broke/' src/event/*_udp.c", tree)
    names = ",".join(changes)
    refusal = sh(f"! {CONFIGURE_MODULE}", tree)
    assert f"relies on: {names}." in refusal and f"EVCORE_ALLOW={names}" in refusal
    assert sh(CONFIGURE_MODULE, tree, EVCORE_ALLOW=names).count("although it has changed") == len(changes)


def test_the_ways_of_adding_it_that_cannot_work_are_refused(patched):
    assert f"Use --add-dynamic-module={ROOT}," in sh(f"! auto/configure --without-http --add-module={ROOT}", patched)
    assert "cannot be a module too" in sh(f"! {CONFIGURE} --add-dynamic-module={ROOT}", patched)


def test_the_library_goes_with_the_modules_and_not_under_the_configuration(patched):
    layout = "--prefix=/etc/nginx --sbin-path=/usr/sbin/nginx --modules-path=/usr/lib/nginx/modules"
    sh(f"{CONFIGURE} {layout} && touch objs/libngx_evcore.so.0", patched)
    sh("make -f objs/Makefile -o objs/libngx_evcore.so.0 install_evcore DESTDIR=stage", patched)
    assert (patched / "stage/usr/lib/nginx/modules/evcore/current/lib/libngx_evcore.so.0").exists()
    assert not (patched / "stage/etc").exists()
    assert "$ORIGIN/../lib/nginx/modules/evcore/" in (patched / "objs/Makefile").read_text()


def test_a_missing_patch_is_named(tree):
    sh(f"patch -p1 --fuzz=0 < {ROOT}/nginx-patches/0001-core.patch", tree)
    assert "0002-quic.patch is not fully applied to src/" in sh(f"! {CONFIGURE}", tree)


def test_another_system_is_refused(patched):
    assert "supports only Linux" in sh(f"! {CONFIGURE} --crossbuild=NetBSD:10:amd64", patched)


def test_make_refuses_what_is_not_an_nginx_tree_or_a_known_version(tmp_path):
    assert "is not an nginx source tree" in sh(f"! make nginx BUILD={tmp_path} NGINX_SRC=/usr", ROOT)
    assert "no source for nginx 0.9" in sh(f"! make nginx BUILD={tmp_path} NGINX_VERSION=0.9", ROOT)


def test_installing_needs_the_source_named(tmp_path):
    assert "add NGINX_SRC=" in sh(f"! make install BUILD={tmp_path}/build PREFIX={tmp_path}/out", ROOT)
    assert not list(tmp_path.iterdir())


def test_a_build_that_fails_names_the_missing_packages_and_installs_none(tmp_path):
    script(tmp_path / "dpkg-query", "exit 1")
    script(tmp_path / "apt-get", f"touch {tmp_path}/called")
    command = f"! PATH={tmp_path}:$PATH make nginx BUILD={tmp_path}/build NGINX_SRC={source()} CC=false"
    advice = sh(command, ROOT).split("sudo apt-get install")[1]
    assert "libclang-dev" in advice and "libperl-dev" not in advice
    assert "libperl-dev" in sh(f"{command} CONFIGURE_ARGS=--with-http_perl_module", ROOT)
    assert not (tmp_path / "called").exists()


def test_help_names_only_targets_that_exist():
    targets = set(re.findall(r"(?:^  |, )make ([a-z-]+)", sh("make help", ROOT), re.M))
    assert {"module", "deb", "install", "test"} <= targets
    assert targets <= set(re.search(r"^\.PHONY:(.*)", sh("make -p help", ROOT), re.M)[1].split())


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
