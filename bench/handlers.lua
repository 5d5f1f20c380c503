-- The Lua scenes' handlers: /lua/NAME runs handlers.NAME. One that returns false has met a fault,
-- and its request fails, so that the load generator counts it.

local backend_port = ...
local semaphore = require "ngx.semaphore"
local ffi = require "ffi"

ffi.cdef "uint64_t probe_usec(void); void probe_spin(intptr_t usec);"
local spin = ffi.C.probe_spin

local handlers = {}
local refused_timers = 0

local function argument(name)
    return tonumber(ngx.var["arg_" .. name])
end

local function connect(port, timeout, pool_size)
    local socket = ngx.socket.tcp()
    socket:settimeout(timeout)
    return socket:connect("127.0.0.1", port, { pool_size = pool_size or 32 }) and socket
end

local function send(socket, path)
    return socket and socket:send("GET " .. path .. " HTTP/1.1\r\nHost: localhost\r\n\r\n")
end

-- Every answer here is "ok".
local function finish(socket)
    return socket:receiveuntil("\r\n\r\nok")() and socket:setkeepalive()
end

function handlers.run(name)
    local passed = handlers[name]()
    if refused_timers > 0 then
        refused_timers, passed = refused_timers - 1, false
    end
    if not passed then
        ngx.status = 500
    end
    ngx.header.content_length = 2
    ngx.print("ok")
end

local function work(_, usec)
    spin(usec)
end

-- ?timer=SECONDS&timer_work=USEC arms a timer when the request is logged.
function handlers.log()
    local delay = argument("timer")
    if delay and not ngx.timer.at(delay, work, argument("timer_work") or 0) then
        refused_timers = refused_timers + 1
    end
end

function handlers.compute()
    spin(argument("usec") or 0)
    return true
end

function handlers.cosocket()
    local socket = connect(backend_port, 2000)
    return send(socket, "/slow") and finish(socket)
end

local last_batch = 0

-- The backend answers all at once. The first answer holds the worker, so one poll reports the rest.
function handlers.batch()
    local socket = connect(backend_port, 2000, 2000)
    local sent = ffi.C.probe_usec()
    local answered = send(socket, "/together") and finish(socket)
    if sent > last_batch then
        spin(40000)
        last_batch = ffi.C.probe_usec()
    end
    return answered
end

function handlers.sleeps()
    for _ = 1, 10 do
        ngx.sleep(0.005)
    end
    return true
end

-- Four ways to wait for 20 ms.
local waits = {
    function()
        ngx.sleep(0.02)
    end,
    function()
        semaphore.new():wait(0.02)
    end,
    function()
        local fired = semaphore.new()
        ngx.timer.at(0.02, function() fired:post() end)
        fired:wait(1)
    end,
    function(socket)
        socket:receive()
    end,
}
local turn = 0

-- Each wait in turn, after computing for longer than it. nginx's clock is a millisecond coarse.
function handlers.compute_then_wait()
    turn = turn % #waits + 1
    local wait, socket = waits[turn], connect(backend_port, 20)
    spin(25000)
    local start = ffi.C.probe_usec()
    wait(socket)
    return ffi.C.probe_usec() - start >= 19000
end

local answer

-- Long polling: waits 30 ms for a semaphore. The request that posts it is sent at once, on a
-- connection that was idle, behind 50 ms of others.
function handlers.long_poll()
    local sockets, timeout = {}, 0.03
    for i = 1, 101 do
        sockets[i] = assert(connect(ngx.var.server_port, 2000, 101))
        if sockets[i]:getreusedtimes() == 0 then
            timeout = 2
        end
    end
    answer = semaphore.new()
    for i, socket in ipairs(sockets) do
        send(socket, i < #sockets and "/lua/compute?usec=500" or "/lua/post")
    end
    local posted = answer:wait(timeout)
    for _, socket in ipairs(sockets) do
        finish(socket)
    end
    return posted
end

function handlers.post()
    return answer:post()
end

return handlers
