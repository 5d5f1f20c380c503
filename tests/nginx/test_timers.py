"""When a timer fires: never early, never late for computing that came after it, and a tick on time."""

import statistics
import time

import pytest

from harness import built_with, probe, wakeups

CLOCKS = pytest.mark.parametrize("main", ["", "timer_resolution 100ms;"], ids=["exact", "timer_resolution"])
# A timer of 100 ms by nginx's clock, which counts whole milliseconds.
FULL_LENGTH = 99

# Each of these requests holds the worker for at least 2 ms, so that ten fit in a tick of 20 ms.
CROWD, NAP = 100, 2000
# One more is running when the tick falls due, and a coarse clock may add two kernel ticks.
MOST_IN_A_TICK = 15
# The rounds in which a timer shows that it repeats.
LEARNING = 5


@CLOCKS
@pytest.mark.parametrize("before", [0, 3, 120])
def test_a_timer_runs_its_whole_delay_after_computing(nginx, headers, main, before):
    server = nginx(probe=probe(headers), main=main)
    for kind in (0, 1, 2):
        usec = int(server.get(f"/probe/sleep?ms=100&spin={before * 1000}&kind={kind}").split()[1])
        assert usec / 1000 > FULL_LENGTH


@CLOCKS
def test_a_connections_timeout_runs_its_whole_delay_after_computing(nginx, upstream, main):
    server = nginx(
        main=main, server=f"location /p {{ proxy_pass http://127.0.0.1:{upstream.port}; proxy_read_timeout 100ms; }}"
    )
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="504"):
        server.get("/p?spin=120000")
    assert (time.monotonic() - start) * 1000 > 120 + FULL_LENGTH


@CLOCKS
def test_luas_timers_run_their_whole_delay_after_computing(lua, upstream, main):
    server = lua(
        f"""
        local socket = ngx.socket.tcp()
        socket:connect("127.0.0.1", {upstream.port})
        socket:settimeout(100)
        local waits = {{
            sleep = function() ngx.sleep(0.1) end,
            semaphore = function() semaphore.new():wait(0.1) end,
            socket = function() socket:receive() end,
            timer = function()
                local fired = semaphore.new()
                ngx.timer.at(0.1, function() fired:post() end)
                fired:wait(10)
            end,
        }}
        compute(120)
        local start = now()
        waits[ngx.var.arg_wait]()
        ngx.print(now() - start)""",
        main=main,
    )
    lengths = {wait: float(server.get(f"/lua?wait={wait}")) for wait in ("sleep", "semaphore", "socket", "timer")}
    assert min(lengths.values()) > FULL_LENGTH, lengths


@CLOCKS
def test_a_timer_from_init_worker_runs_its_whole_delay_after_computing(lua, load_order, main):
    http = """init_worker_by_lua_block {
        compute(120)
        local start = now()
        ngx.timer.at(0.1, function() ngx.log(ngx.NOTICE, "took ", now() - start) end)
    }"""
    assert float(lua("", http=http, main=main, **load_order).logged(r"took ([\d.]+)")[1]) > FULL_LENGTH


@CLOCKS
def test_a_timer_is_not_made_late_by_computing_that_follows_it(nginx, headers, main):
    """The rival is due at 300 ms, and the sleep at 200 + 200. It would lose if both were moved, or neither."""
    server = nginx(probe=probe(headers), main=main)
    assert server.get("/probe/sleep?rival=300&pause=200&ms=200").startswith("rival")


def test_a_repeating_lua_timer_is_not_made_late_by_its_own_work(lua):
    """Lua arms the next round before it runs this one."""
    server = lua("""
        local order, done = {}, semaphore.new()
        local function note(what) order[#order + 1] = what if #order == 3 then done:post() end end
        ngx.timer.every(0.3, function()
            note("tick")
            if #order == 1 then
                compute(200)
                ngx.timer.at(0.2, function() note("later") end)
            end
        end)
        done:wait(10)
        ngx.print(table.concat(order, " ", 1, 3))""")
    assert server.get("/lua") == "tick tick later"


@pytest.mark.parametrize("again, winner", [(350, "timeout"), (500, "rival")])
def test_a_modules_timer_stays_put_when_it_is_moved_by_under_300_ms(nginx, flavour, headers, again, winner):
    server = nginx(flavour, probe=probe(headers))
    assert server.get(f"/probe/sleep?ms=100&again={again}&rival=300").startswith(winner)


def assert_on_time(counts, flavour):
    """`counts` are how many requests were served in each round of a 20 ms timer."""
    counts = [int(count) for count in counts[LEARNING:]]
    if flavour == "stock":
        assert statistics.mean(counts) > MOST_IN_A_TICK
    else:
        assert 0 < max(counts) <= MOST_IN_A_TICK, counts


@pytest.mark.parametrize("load", ["requests", "replies", "keepalive_min_timeout", "timer_resolution"])
def test_a_timer_that_repeats_ticks_on_time_under_load(origin, nginx, flavour, saturate, load):
    if load == "keepalive_min_timeout" and any(built_with(f"nginx/1.{minor}.") for minor in (22, 26)):
        pytest.skip("nginx has the directive from 1.27.4")
    server = nginx(
        flavour,
        probe=probe("stock"),
        main="timer_resolution 5ms;" * (load == "timer_resolution"),
        events="multi_accept on;",
        http=origin.proxy["http"] + "keepalive_min_timeout 5s;" * (load == "keepalive_min_timeout"),
        server=origin.proxy["server"],
    )
    saturate(server, f"/proxy?reply_nap={NAP}" if load == "replies" else f"/ok?nap={NAP}", CROWD)
    assert_on_time(server.get("/probe/sleep?ms=20&rounds=12").split()[:-1], flavour)


@pytest.mark.patched_only
def test_a_timer_marked_as_pacing_ticks_on_time_from_its_first_round(nginx, saturate):
    server = nginx(events="multi_accept on;")
    saturate(server, f"/ok?nap={NAP}", CROWD)
    counts = server.get("/probe/sleep?ms=20&rounds=4&kind=1").split()[:-1]
    assert 0 < max(map(int, counts)) <= MOST_IN_A_TICK


@pytest.mark.parametrize("load", ["/ok", "/cosocket"])
@pytest.mark.parametrize(
    "ticker",
    ["for _ = 1, 12 do ngx.sleep(0.02) tick() end", "ngx.timer.every(0.02, tick) done:wait(15)"],
    ids=["sleeps", "every"],
)
def test_luas_tickers_tick_on_time_under_load(origin, lua, flavour, saturate, ticker, load):
    server = lua(
        f"""
        local counts, done = {{}}, semaphore.new()
        local function tick()
            counts[#counts + 1] = ngx.shared.d:get("served") or 0
            ngx.shared.d:set("served", 0)
            if #counts == 12 then done:post() end
        end
        {ticker}
        ngx.print(table.concat(counts, " ", 1, 12))""",
        events="multi_accept on;",
        http='lua_shared_dict d 64k; log_by_lua_block { ngx.shared.d:incr("served", 1, 0) }',
        server=f"""location /cosocket {{ content_by_lua_block {{
            local socket = ngx.socket.tcp()
            assert(socket:connect("127.0.0.1", {origin.port}, {{ pool_size = {CROWD} }}))
            socket:send("GET /ok HTTP/1.1\\r\\nHost: localhost\\r\\n\\r\\n")
            socket:receiveany(4096)
            socket:setkeepalive()
            ngx.print("ok")
        }} }}""",
    )
    saturate(server, f"{load}?reply_nap={NAP}", CROWD)
    assert_on_time(server.get("/lua").split(), flavour)


def test_the_timeouts_of_closed_connections_do_not_keep_waking_the_worker(nginx):
    server = nginx(http="keepalive_timeout 1s;")
    for _ in range(200):
        server.get("/ok")
        time.sleep(0.002)
    (worker,) = server.ready_workers()
    before = wakeups(worker)
    time.sleep(1.2)
    # It has yet to hear of the last close, at most, and may look once at what was its earliest deadline.
    assert wakeups(worker) - before <= 3
