"""Building and running away from the checkout. The git tests see what is committed."""

import json
import re
import shutil
import threading
import time

import pytest

from conftest import MODULES, new_directory, sh, source
from harness import BUILD, ROOT, Nginx, binary, probe, receive, shared_object


@pytest.fixture(scope="module")
def installed():
    """The prefix of an install that was staged from a clone, and the tree that it was built in."""
    home = new_directory()
    sh(f"git clone -q file://{ROOT} checkout", home)
    before = sh(f"cp -R {source()} source && tar c source | sha256sum", home)
    (home / "source.h").touch()
    variables = "BUILD=../build NGINX_SRC=../source PREFIX=../front/ DESTDIR=../stage"
    options = f"{MODULES} --add-dynamic-module=examples/pacer --with-cc-opt='-I .. -include source.h'"
    sh(f'make install {variables} CONFIGURE_ARGS="{options}"', home / "checkout")
    assert sh("tar c source | sha256sum", home) == before
    shutil.rmtree(home / "checkout")
    sh("rm -r evcore libngx_evcore.so* ngx_evcore*.h", home / "build/patched/objs")
    return home / "stage" / home.relative_to("/") / "front", home / "build/patched"


def running(path, **pieces):
    server = Nginx(probe=probe("stock"), **pieces)
    server.binary = path
    return server


def test_the_installed_nginx_uses_the_library_in_its_own_prefix(installed):
    prefix, _ = installed
    (library,) = re.findall(r"libngx_evcore\.so\.0 => (\S+)", sh(f"ldd {prefix}/sbin/nginx"))
    assert re.fullmatch(rf"{prefix}/sbin/\.\./evcore/[\d.]+-\w{{12}}/lib/libngx_evcore\.so\.0", library)
    assert "soname: [libngx_evcore.so.0]" in sh(f"readelf -d {library}")
    # Another build goes to another directory, even under one prefix.
    assert library.split("/")[-3] not in sh(f"readelf -d {binary('patched')}")


def test_an_install_has_only_the_users_options_with_paths_from_where_they_were_typed(installed):
    prefix, tree = installed
    home = tree.parents[1]
    assert sh(f"{prefix}/sbin/nginx -V").split("configure arguments: ")[1].strip() == (
        f"--prefix={home}/front {MODULES} --add-dynamic-module={home}/checkout/examples/pacer"
        f" --with-cc-opt='-I{home}/checkout/.. -include source.h' --with-evcore={home}/checkout"
    )


def test_the_example_module_runs_in_the_installed_nginx(installed):
    prefix, _ = installed
    module = prefix / "modules/ngx_http_pacer_module.so"
    assert "ngx_evcore_should_yield" in sh(f"nm -D {module}")
    with running(prefix / "sbin/nginx", modules=[module], server="location /pacer { pacer; }") as server:
        start = time.monotonic()
        assert server.get("/pacer").count("frame") == 10 and time.monotonic() - start >= 0.19


def test_the_example_module_built_for_stock_runs_on_stock_and_in_both_forms(tmp_path):
    (tmp_path / "list.c").write_text("""
        extern char ngx_http_pacer_module;
        void *ngx_modules[] = { &ngx_http_pacer_module, 0 };
        char *ngx_module_names[] = { "ngx_http_pacer_module", 0 };""")
    module = shared_object("stock", ROOT / "examples/pacer/ngx_http_pacer_module.c", tmp_path / "list.c")
    for flavour in ("stock", "patched", "module"):
        with Nginx(flavour, modules=[module], server="location /pacer { pacer; }") as server:
            assert server.get("/pacer").count("frame") == 10


def test_a_module_built_for_the_patched_nginx_is_refused_by_stock_at_once():
    result = Nginx("stock", probe=probe("patched")).test_configuration()
    assert result.returncode == 1 and "undefined symbol: ngx_ev" in result.stderr


def test_the_plain_c_example_builds_by_its_own_instructions(installed, tmp_path):
    prefix, tree = installed
    shutil.copy(ROOT / "examples/timers.c", tmp_path)
    command = " ".join(re.findall(r"^ \* {5,}(.*?)\\?$", (tmp_path / "timers.c").read_text(), re.M))
    environment = {"N": str(tree), "PKG_CONFIG_PATH": f"{prefix}/evcore/current/lib/pkgconfig"}
    assert sh(f"{command} -Wall -Werror && ./a.out", tmp_path, **environment) == "soon at 20 ms\nlater at 3600000 ms\n"


def test_live_upgrades_between_patched_builds_and_back_to_stock_drop_nothing(installed):
    ours = {"events": "evcore_stall_threshold 1s;", "status": True}
    server = running(new_directory() / "nginx", daemon="on", workers=2, status=False)
    server.binary.symlink_to(binary("stock"))
    statuses, done = [], threading.Event()

    def load():
        while not done.is_set() and len(statuses) < 100_000:
            with server.send("/probe/sleep?ms=5") as client:
                statuses.append(receive(client)[0])

    with server:
        thread = threading.Thread(target=load)
        thread.start()
        steps = [
            (binary("patched"), ours),
            (installed[0] / "sbin/nginx", ours),
            (binary("stock"), {"events": "", "status": False}),
        ]
        for target, pieces in steps:
            in_flight = server.send("/probe/sleep?ms=700")
            server.upgrade(target, **pieces)
            assert receive(in_flight)[0] == 200
            assert receive(server.send("/json"))[0] == (200 if pieces is ours else 404)
        assert thread.is_alive()
        done.set()
        thread.join()
    assert set(statuses) == {200}


def test_a_packager_builds_statically_and_offline_from_the_crate(tree):
    home = tree.parent
    sh(
        f"cargo package --locked --allow-dirty --no-verify --target-dir {home}/target",
        ROOT,
        CARGO_BUILD_BUILD_DIR=f"{home}/target",
    )
    sh("tar xf target/package/*.crate && mv ngx-evcore-* ngx-evcore", home)
    sh("mkdir .cargo && cargo vendor --locked --manifest-path ../ngx-evcore/Cargo.toml > .cargo/config.toml", tree)
    sh(
        f"""cat ../ngx-evcore/nginx-patches/*.patch | patch -p1 --fuzz=0 &&
            auto/configure {MODULES} --with-evcore=../ngx-evcore --with-evcore-static && make -j2""",
        tree,
        CARGO_NET_OFFLINE="true",
        CARGO_HOME=f"{home}/empty",
        # As in Cargo.toml, whatever the tests' environment says. It is what hides Rust's own symbols.
        CARGO_PROFILE_RELEASE_LTO="true",
    )
    assert "evcore" not in sh("ldd objs/nginx", tree)
    exported = sh("nm -D --defined-only objs/nginx", tree)
    assert " T ngx_event_add_timer" in exported and not re.search(r" (_ZN|_R|rust_|__rust)", exported)
    server = Nginx(probe=probe("patched"))
    server.binary = tree / "objs/nginx"
    with server:
        assert server.get("/probe/sleep?ms=20&kind=1").startswith("timeout")
        assert json.loads(server.get("/json"))["slots"][0]["timers_fired"] == 1


def test_cargo_alone_builds_it_from_a_git_url():
    home = new_directory()
    sh(
        f"cargo init -q --lib --vcs none --name user && cargo add -q ngx-evcore --git file://{ROOT} && cargo build",
        home,
    )
    assert "ngx-evcore" in (home / "Cargo.lock").read_text()


@pytest.mark.parametrize("headers", ["stock", "patched"])
def test_an_ngx_rust_module_runs_its_timers_on_the_library(headers):
    target = new_directory()
    tree = {"NGINX_SOURCE_DIR": str(BUILD / headers), "NGINX_BUILD_DIR": str(BUILD / headers / "objs")}
    sh(f"cargo build --locked --target-dir {target}", ROOT / "tests/nginx/rust-module", **tree)
    with Nginx(modules=[target / "debug/librust_module.so"]) as server:
        server.logged("rust module woke 3")
        (slot,) = json.loads(server.get("/json"))["slots"]
        assert slot["timers_fired"] == 3 and slot["active"]["timers_armed"] >= 1
