"""The loads of `make parity`. servers.py has their listeners and locations, and handlers.lua their Lua.

The probe module makes a request with `spin=N` compute for N µs, and one with `reply_spin=N` do so
when its reply has come. That stands for a module's work, and makes the worker the limit.
"""

from load import Clients, Scene

SMALL = Clients("small", connections=200)
BUSY = Clients("busy", "/ok?spin=50", 200, heavy=True)
NEWCOMERS = Clients("new", connections=4, fresh=True, think=0.02)
KEPT = Clients("kept", connections=4, think=0.01)
DOWNLOADS = Clients("downloads", "/origin/20MB", 4, heavy=True)

SCENES = [
    Scene("keep-alive", [SMALL]),
    Scene("short connections", [Clients("short", connections=50, fresh=True)]),
    Scene("four workers", [Clients("short", "/ok?spin=50", 50, fresh=True)], {"workers": 4}),
    Scene(
        "downloads and a flushed log",
        [DOWNLOADS, SMALL, NEWCOMERS],
        {"server": "access_log /dev/null combined buffer=1m flush=1s;"},
    ),
    Scene("upstream pool", [Clients("proxied", "/pool/slow", 2000)]),
    Scene("upstream pool, expensive replies", [Clients("proxied", "/pool/slow?reply_spin=100", 2000)]),
    Scene(
        "overloaded UDP proxy",
        [Clients("flood", listener="udp-proxy", protocol="flood", body=32, heavy=True), KEPT],
        {"connections": 4096},
    ),
    Scene(
        "limit_req and a closing upstream",
        [
            Clients("delayed", "/limited/closing", 2, body=100, think=0.001),
            Clients("blocking", "/ok?spin=60000", think=0.04, heavy=True),
        ],
        {
            "http": "limit_req_zone $server_port zone=limited:64k rate=50r/s;",
            "server": "location /limited/ { limit_req zone=limited burst=100; proxy_pass http://pool/; }",
        },
    ),
    Scene("UDP beside HTTP", [BUSY, Clients("UDP", "", 5, "udp", "udp", body=32, patience=0.1)]),
    Scene(
        "UDP beside HTTP, multi_accept",
        [BUSY, Clients("UDP", "", 400, "udp", "udp", body=32, patience=0.1)],
        {"events": "multi_accept on;"},
    ),
    Scene(
        "short connections and timer_resolution",
        [BUSY, Clients("short", connections=50, fresh=True)],
        {"main": "timer_resolution 10ms;"},
    ),
    Scene(
        "HTTP/1 beside HTTP/2",
        [Clients("HTTP/2", "/ok?spin=20", 200, "h2c", "http2", streams=5, heavy=True), SMALL],
    ),
    Scene("uploads", [Clients("uploads", "/backend/", 8, body=1_000_000, heavy=True), SMALL]),
    Scene(
        "WebSockets",
        [
            Clients("WebSockets", "/websocket", 500, protocol="websocket", body=200),
            Clients("proxied", "/backend/", 100),
        ],
    ),
    Scene("gRPC", [Clients("calls", "/grpc/", 20, "h2", "http2", body=200, streams=10), KEPT]),
    Scene(
        "HTTP/3", [Clients("HTTP/3", "/files/page", 20, "h3", "http3", streams=4, heavy=True), KEPT], since=(1, 25, 0)
    ),
    Scene(
        "TLS on both sides",
        [
            Clients("proxied", "/origin-tls/ok", 100, "tls"),
            Clients("handshakes", "/ok", 10, "tls", fresh=True, heavy=True),
        ],
    ),
    Scene(
        "caching",
        [Clients("hits", "/cached/page", 100), Clients("misses", "/missed/page", 20, heavy=True)],
        {
            "http": """proxy_cache_path cache keys_zone=cache:8m max_size=50m; proxy_cache_valid 1s;
                map $request_id $one_of_many { ~^(...) $1; }""",
            "server": """
                location /cached/ { proxy_pass http://origin/; proxy_cache cache; proxy_cache_use_stale updating; }
                location /missed/ { proxy_pass http://origin/; proxy_cache cache; proxy_cache_key $one_of_many; }""",
        },
    ),
    Scene(
        "worker_connections running out",
        [Clients("kept", "/pool/slow?spin=50", 150), Clients("short", "/pool/slow?spin=50", 100, fresh=True)],
        {"connections": 256},
    ),
    Scene(
        "Lua: downloads and a timer",
        [DOWNLOADS, SMALL, NEWCOMERS],
        {"http": "init_worker_by_lua_block { ngx.timer.every(1, function() end) }"},
        lua=True,
    ),
    Scene(
        "Lua: a 0 ms timer for each request", [Clients("arming", "/lua/compute?timer=0&timer_work=100", 300)], lua=True
    ),
    Scene(
        "Lua: a 1 ms timer for each request",
        [Clients("arming", "/lua/compute?timer=0.001&timer_work=100", 300)],
        lua=True,
    ),
    Scene(
        "Lua: a timer for each of 2,000 replies",
        [Clients("replies", "/lua/batch?timer=0", 2000, think=0.001)],
        lua=True,
    ),
    Scene("Lua: computing, then waiting", [Clients("waits", "/lua/compute_then_wait", think=0.001)], lua=True),
    Scene("Lua: long polling", [Clients("polls", "/lua/long_poll", think=0.005)], lua=True),
    Scene(
        "Lua: sleeps beside 5,000 stream sessions",
        [
            Clients("sessions", "", 5000, "stream-echo", "echo", body=100, heavy=True),
            Clients("sleeps", "/lua/sleeps", think=0.001),
        ],
        lua=True,
    ),
    Scene("Lua: cosocket pool", [Clients("pooled", "/lua/cosocket?spin=100", 400)], lua=True),
]
