"""Debian's own packages, untouched, in a private root: this system's are not changed."""

import json
import os
import platform
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import CACHE, new_directory, sh
from harness import ROOT, children, wait_for

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or platform.freedesktop_os_release()["ID"] != "debian", reason="needs root on Debian"
)

PACKAGES = "nginx nginx-common nginx-dev lua-resty-core lua-resty-lrucache " + " ".join(
    f"libnginx-mod-{name}" for name in ("http-ndk", "http-lua", "http-echo", "http-js", "nchan", "rtmp", "stream")
)
ENABLED = "/etc/nginx/modules-enabled"
SITE = """
    server {
        listen 127.0.0.1:8080;
        location /echo { echo_sleep 0.05; echo slept; }
        location /lua { content_by_lua_block { ngx.sleep(0.05) ngx.say("slept") } }
        location /held { content_by_lua_block {
            ngx.log(ngx.ERR, "holding")
            while not ngx.worker.exiting() do ngx.sleep(0.01) end
            ngx.sleep(0.05) ngx.say("slept") } }
        include /etc/nginx/evcore-*.conf;
    }"""


class Root:
    def __init__(self, pid):
        self.pid = pid

    def sh(self, command):
        return sh(f"nsenter --target {self.pid} --mount --net --pid sh -ec {shlex.quote(command)}")

    def write(self, path, text):
        self.sh(f"echo {shlex.quote(text)} > {path}")

    def get(self, path):
        return self.sh(f"curl -fsS --noproxy '*' --max-time 20 http://127.0.0.1:8080{path}")

    def workers(self):
        return set(self.sh("pgrep -P $(cat /run/nginx.pid)").split())

    def has_module(self):
        (answer,) = {"ngx_evcore_module.so" in self.sh(f"cat /proc/{pid}/maps") for pid in self.workers()}
        return answer

    def reload(self):
        """A plain reload, which a request in the old workers must outlive."""
        old = self.workers()
        self.sh(": > /var/log/nginx/error.log")
        with ThreadPoolExecutor() as pool:
            held = pool.submit(self.get, "/held")
            wait_for(lambda: "holding" in self.sh("cat /var/log/nginx/error.log"), "the request")
            self.sh("nginx -s reload")
            assert held.result() == "slept\n"
        wait_for(lambda: not old & self.workers(), "the old workers to exit")
        assert self.get("/echo") == self.get("/lua") == "slept\n"
        self.sh(r"! grep -E '\[(alert|emerg|crit)\]' /var/log/nginx/error.log")


@pytest.fixture(scope="module")
def root():
    home = new_directory()
    sh(f"apt-get -qq -o APT::Sandbox::User=root download {PACKAGES}", home)
    command = [ROOT / "tests/tools/private-root", new_directory(), "sh", "-c", "echo ready; exec sleep infinity"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"ready\n"
            root = Root(*children(holder.pid))
            # The tests start and reload nginx themselves, so that they know when.
            root.write("/usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101")
            root.sh("chmod +x /usr/sbin/policy-rc.d")
            root.sh(f"DEBIAN_FRONTEND=noninteractive dpkg -i {home}/*.deb && rm -f /etc/nginx/sites-enabled/*")
            root.write("/etc/nginx/sites-enabled/test", SITE)
            yield root
        finally:
            holder.kill()


@pytest.fixture(scope="module")
def package(root):
    build = new_directory()
    root.sh(f"CARGO_NET_OFFLINE=true make -C {ROOT} deb BUILD={build} CACHE={CACHE}")
    (path,) = build.glob("libnginx-mod-evcore_*.deb")
    return path


def test_the_package_is_hardened_tied_to_the_abi_and_clean(root, package, tmp_path):
    (abi,) = (name for name in root.sh("dpkg-query -W -f '${Provides}' nginx").split(", ") if "-abi-" in name)
    assert abi in sh(f"dpkg-deb -f {package} Depends")
    elf = sh(f"dpkg-deb -x {package} . && readelf -W -d -l --dyn-syms usr/lib/nginx/modules/*.so", tmp_path)
    assert "BIND_NOW" in elf and "GNU_RELRO" in elf and "__stack_chk_fail" in elf and "RUNPATH" not in elf
    sh(f"lintian --fail-on error,warning {package}")


def test_install_and_removal_take_effect_on_a_reload_beside_debians_modules(root, package):
    root.sh("nginx")
    assert root.get("/echo") == "slept\n" and not root.has_module()

    assert "Processing triggers for nginx" in root.sh(f"dpkg -i {package}")
    root.write("/etc/nginx/evcore-status.conf", "location /json { evcore_status json; }")
    root.write(f"{ENABLED}/99-stream.conf", "stream { server { listen 127.0.0.1:8081; return $evcore_loop_lag; } }")
    # Where the package puts itself, then before all the other modules, then after them.
    for place in ("50", "00", "98"):
        root.sh(f"cd {ENABLED} && mv *-mod-evcore.conf link && mv link {place}-mod-evcore.conf")
        root.reload()
        assert root.has_module()
        assert sum(slot["timers_fired"] for slot in json.loads(root.get("/json"))["slots"]) >= 2
        assert float(root.sh("bash -c 'cat < /dev/tcp/127.0.0.1/8081'")) >= 0

    root.sh(f"cd {ENABLED} && mv 98-mod-evcore.conf 50-mod-evcore.conf && rm 99-stream.conf ../evcore-status.conf")
    assert "Processing triggers for nginx" in root.sh("dpkg --purge libnginx-mod-evcore")
    root.reload()
    assert not root.has_module() and "evcore" not in root.sh(f"ls {ENABLED}")
    assert "/usr/sbin/nginx" not in root.sh("dpkg --verify nginx")


def test_make_module_finds_nginx_dev_by_itself(root):
    build = new_directory()
    said = root.sh(f"CARGO_NET_OFFLINE=true make -C {ROOT} module NGINX=/usr/sbin/nginx BUILD={build} CACHE={CACHE}")
    assert f"built {build}/module/ngx_evcore_module.so" in said
    assert "only headers" in (build / "module/configure.log").read_text()
