"""A clock for nginx that no pause of the machine can move."""

import mmap
import struct
import tempfile

from harness import ROOT, preloading, scratch


class Clock:
    """Give `wrapper` to `Nginx`. Time then moves only when told to, and by `step` microseconds at each reading."""

    def __init__(self, step=0):
        with tempfile.NamedTemporaryFile(dir=scratch().name, delete=False, buffering=0) as file:
            file.write(struct.pack("ll", 1000 * 10**9, 1000 * step))
            self.words = memoryview(mmap.mmap(file.fileno(), 0)).cast("l")
        self.wrapper = [*preloading(ROOT / "tests/nginx/clock.c"), f"TEST_CLOCK={file.name}"]

    def advance(self, server, msec):
        """The worker first handles the input that it has. It then sees the new time, and fires what is due."""
        server.get("/ok")
        self.jump(msec)
        for _ in range(2):
            server.get("/ok")

    def jump(self, msec):
        self.words[0] += msec * 10**6


def even_clock():
    """A wrapper under which all handlers cost the same, so that noise cannot make a client look light."""
    return Clock(step=20).wrapper
