"""The README's first steps."""

import subprocess
import urllib.error
import urllib.request

from harness import ROOT, binary, free_port, wait_for


def test_the_example_serves_what_it_says_to_try_and_stops_when_told(spawn):
    port = free_port()
    example = spawn(ROOT / "scripts/run-example", binary("patched"), port, stdout=subprocess.PIPE, text=True)

    def fetch(path):
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}{path}").read()
        except urllib.error.URLError:
            return None

    assert b"on ngx-evcore; this request waited 0." in wait_for(lambda: fetch("/"))
    assert fetch("/paced").startswith(b"GIF") and b'"slots"' in fetch("/evcore/status")
    assert b"nginx_evcore_timers_armed" in fetch("/evcore/metrics")
    example.terminate()
    assert f"curl http://127.0.0.1:{port}/evcore/status" in example.communicate()[0]
    assert fetch("/") is None
