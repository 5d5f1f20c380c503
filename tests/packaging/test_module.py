"""Building the dynamic module, and the binaries that it refuses."""

import json
import re

import pytest

from conftest import CACHE, MODULES, new_directory, script, sh, source
from harness import BUILD, MODULE, ROOT, Nginx, binary

DEBIAN_LAYOUT = "--prefix=/usr/share/nginx --modules-path=/usr/lib/nginx/modules"


def exports(path):
    return set(sh(f"nm -D --defined-only --format=just-symbols {path}").split())


def serves_its_status(module, *others, **pieces):
    with Nginx("stock", modules=[module, *others], status=True, **pieces) as server:
        assert server.get("/probe/sleep?ms=20&kind=1").startswith("timeout")
        return json.loads(server.get("/json"))["slots"][0]["timers_fired"] == 1


def test_the_module_stands_alone_and_exports_only_its_interface():
    interface = "mark_timer should_yield is_prompt use_rbtree loop_lag version timer_lists find_timer expire_timers"
    for_nginx = {"ngx_modules", "ngx_module_names", "ngx_module_order"}
    assert exports(MODULE) == for_nginx | {f"ngx_evcore_{name}" for name in interface.split()}
    dynamic = sh(f"readelf -d {MODULE}")
    assert "SYMBOLIC" in dynamic and "NODELETE" not in dynamic
    assert all(re.match(r"libc\.|libm\.|libgcc_s\.|ld-", name) for name in re.findall(r"library: \[(.*)\]", dynamic))


def test_nginxs_own_configure_builds_it_beside_another_module(tree):
    (tree.parent / "evcore").symlink_to(ROOT)
    addons = "--add-dynamic-module=../evcore --add-dynamic-module=../evcore/examples/pacer"
    sh(f"auto/configure {MODULES} {addons} && make -j2 modules", tree)
    pacer = tree / "objs/ngx_http_pacer_module.so"
    assert "ngx_http_pacer_module" in exports(pacer)
    assert serves_its_status(tree / "objs/ngx_evcore_module.so", pacer)


def test_it_is_built_for_a_binary_from_what_that_says_of_itself():
    home = new_directory()
    # As a vendor's would, it names directories that exist only where it was built.
    extra = "--add-module=/gone/lua --with-pcre=/gone/pcre --with-cc-opt='-O2 -DVENDOR=\\$HOME'"
    script(home / "nginx", f'[ "$1" = -V ] || exec {binary("stock")} "$@"; echo "$({binary("stock")} -V 2>&1) {extra}"')
    assert "for nginx/1.28.3" in sh(f"make module NGINX={home}/nginx BUILD={home} CACHE={CACHE}", ROOT)
    assert "-O2 -DVENDOR=$HOME" in (home / "module/objs/Makefile").read_text()
    assert serves_its_status(home / "module/ngx_evcore_module.so")


@pytest.mark.parametrize(
    "release, arguments, advice",
    [
        ("nginx/1.99.0", "--with-compat", "https://nginx.org/download/nginx-1.99.0.tar.gz"),
        ("nginx/1.99.0 (Ubuntu)", DEBIAN_LAYOUT, "apt-get install nginx-dev"),
        ("openresty/1.28.3.1", "--with-compat", "NGINX_SRC=openresty-1.28.3.1/bundle/nginx-1.28.3"),
        ("nginx/1.18.0 (Ubuntu)", DEBIAN_LAYOUT, "1.22.0 or later is needed"),
    ],
)
def test_it_names_the_source_that_a_binary_needs(tmp_path, release, arguments, advice):
    nginx = script(tmp_path / "nginx", f"echo 'nginx version: {release}\nconfigure arguments: {arguments}' >&2")
    assert advice in sh(f"! make module NGINX={nginx} BUILD={tmp_path}", ROOT)


def test_it_is_not_built_for_what_it_cannot_go_into(tmp_path):
    make = f"! make module BUILD={tmp_path} NGINX="
    assert "cannot run" in sh(f"{make}{tmp_path}/missing", ROOT)
    assert "is not nginx" in sh(f"{make}/bin/true", ROOT)
    assert "already has ngx-evcore" in sh(f"{make}{binary('patched')}", ROOT)
    other = script(tmp_path / "nginx", "echo 'nginx version: nginx/1.30.0'")
    assert "is nginx/1.30.0, but" in sh(f"{make}{other} NGINX_SRC={source()}", ROOT)


def refusal(nginx, module=MODULE):
    directory = new_directory()
    (directory / "nginx.conf").write_text(f"load_module {module}; pid pid; events {{}}")
    return sh(f"{nginx} -t -e stderr -p {directory} -c nginx.conf; test $? = 1")


def changed_copy(flavour, file, change):
    """A built tree in which one file has changed, though make does not know it."""
    tree = new_directory() / flavour
    sh(f"cp -a {BUILD / flavour} {tree}")
    original = BUILD / flavour / "src" / file
    sh(f"sed -i '{change}' src/{file} && ! cmp -s {original} src/{file} && touch -r {original} src/{file}", tree)
    return tree


def test_a_binary_that_has_the_library_says_so():
    assert "this nginx already has ngx-evcore built in" in refusal(binary("patched"))


EVENT, CONNECTION, RBTREE = "event/ngx_event.h", "core/ngx_connection.h", "core/ngx_rbtree.c"


@pytest.mark.parametrize(
    "file, change, reason",
    [
        ("event/ngx_event_posted.c", "$a ngx_queue_t ngx_posted_delayed_events;", "this is OpenResty"),
        (EVENT, "s/.* cancelable:1;/unsigned added:1; &/", 'its "cancelable" flag'),
        (EVENT, "s/.* instance:1;/unsigned added:1; &/", '"instance" flag'),
        (EVENT, "s/ timedout:1/ timer_set:1/; t; s/ timer_set:1/ timedout:1/", "its timer's flags"),
        (EVENT, "s/ posted:1/ closed:1/; t; s/ closed:1/ posted:1/", 'its "posted" flag'),
        (EVENT, "s/ngx_queue_t  *queue;/& void *added;/", "ngx_event_t has other fields"),
        # What Debian's 1.22.1 has over nginx's.
        (CONNECTION, "s/.* idle:1;/unsigned added:1; &/", 'its "reusable" flag'),
        (CONNECTION, "s/ idle:1/ destroyed:1/; t; s/ destroyed:1/ idle:1/", 'its "idle" flag'),
        (CONNECTION, "s/.* close:1;/& unsigned added:1;/", 'its "shared" flag'),
        (CONNECTION, "s/.*sendfile_task;/& void *added;/", "ngx_connection_t has other fields"),
        ("core/ngx_cycle.h", "s/.* connection_n;/void *added; &/", "ngx_cycle_t differs"),
        (RBTREE, "s/tree->insert(/ngx_rbtree_insert_timer_value(/", "ngx_rbtree_insert() does not leave"),
        (RBTREE, "s/if (red) {/& ngx_rbt_black(temp);/", "ngx_rbtree_delete() does more"),
        (RBTREE, "s/node->key = 0;/ngx_memzero(node, sizeof(*node));/", "padding"),
    ],
)
def test_a_binary_that_differs_is_refused_with_the_reason(file, change, reason):
    tree = changed_copy("stock", file, change)
    # Loading a module runs nothing else that these changes touch, so the rest need not be compiled again.
    users = "nginx cycle conf_file" if "cycle" in file else "connection rbtree event_timer event_posted"
    sh("; ".join(f"find objs/src -name {name}.o -delete -o -name ngx_{name}.o -delete" for name in users.split()), tree)
    sh("make -j2 -f objs/Makefile objs/nginx", tree)
    assert reason in refusal(tree / "objs/nginx")


def test_a_module_for_openresty_is_refused_by_plain_nginx():
    queue = "extern ngx_queue_t  ngx_posted_delayed_events;\\n#define HAVE_POSTED_DELAYED_EVENTS_PATCH"
    tree = changed_copy("module", "event/ngx_event_posted.h", f"s/^extern .* ngx_posted_events;/&\\n{queue}/")
    sh("rm objs/addon/glue/*.o && make -j2 -f objs/Makefile -o objs/libngx_evcore.a objs/ngx_evcore_module.so", tree)
    assert "it is for OpenResty" in refusal(binary("stock"), tree / "objs/ngx_evcore_module.so")
