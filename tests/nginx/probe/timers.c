
/*
 * Actions that use timers as modules rightly do.  kind=1 marks one as pacing
 * and kind=2 as a timeout, where the headers allow it.
 */


#include "probe.h"


#define PROBE_MAX_TICKS  20000


typedef struct {
    ngx_event_t             timer;
    ngx_event_t             rival;
    ngx_http_request_t     *request;
    ngx_peer_connection_t   peer;
    uint64_t                start;
    ngx_uint_t              finished;
    ngx_int_t               rounds;
    ngx_uint_t              naps;
    u_char                  counts[256];
    u_char                 *counts_end;
} probe_wait_t;


static ngx_uint_t   probe_fired;
static ngx_int_t    probe_timer_spin;
static ngx_event_t  probe_long;

static ngx_event_t  probe_tick;
static ngx_msec_t   probe_tick_period;
static ngx_msec_t   probe_tick_deadline;
static uint64_t     probe_tick_last;
static u_char       probe_ticks[PROBE_MAX_TICKS * 24];
static u_char      *probe_ticks_end;


static void
probe_mark(ngx_http_request_t *r, ngx_event_t *ev)
{
#ifdef NGX_EVCORE_API
    ngx_evcore_mark_timer(ev, probe_arg(r, "kind"));
#endif
}


static void
probe_wait_cleanup(void *data)
{
    probe_wait_t  *w = data;

    if (w->timer.timer_set) {
        ngx_del_timer(&w->timer);
    }

    if (w->rival.timer_set) {
        ngx_del_timer(&w->rival);
    }

    if (w->peer.connection) {
        ngx_close_connection(w->peer.connection);
    }
}


static void
probe_wait_finish(probe_wait_t *w, const char *outcome)
{
    ngx_http_request_t  *r = w->request;
    ngx_connection_t    *c = r->connection;

    if (w->finished++) {
        ngx_log_error(NGX_LOG_ALERT, c->log, 0, "probe: finished twice");
        return;
    }

    ngx_http_finalize_request(r, probe_reply(r, "%s %uL", outcome,
                                             probe_usec() - w->start));
    ngx_http_run_posted_requests(c);
}


static void
probe_wait_timer_handler(ngx_event_t *ev)
{
    probe_wait_finish((probe_wait_t *) ev, "timeout");
}


static void
probe_wait_rival_handler(ngx_event_t *ev)
{
    probe_wait_finish(ngx_rbtree_data(ev, probe_wait_t, rival), "rival");
}


static void
probe_wait_round_handler(ngx_event_t *ev)
{
    probe_wait_t  *w = (probe_wait_t *) ev;

    w->counts_end = ngx_slprintf(w->counts_end,
                                 w->counts + sizeof(w->counts) - 1,
                                 "%ui ", probe_naps - w->naps);
    w->naps = probe_naps;

    if (--w->rounds) {
        ngx_add_timer(ev, probe_arg(w->request, "ms"));
        return;
    }

    probe_wait_finish(w, (char *) w->counts);
}


static void
probe_wait_peer_handler(ngx_event_t *ev)
{
    u_char             byte;
    ngx_connection_t  *c = ev->data;

    if (!ev->write && c->recv(c, &byte, 1) == 1) {
        probe_wait_finish(c->data, "answer");
    }
}


/*
 * sleep?ms= replies with what ended it, and the microseconds that it took.
 *
 *   port=       races a byte from that port
 *   rival=MSEC  races a timer that is armed pause=MSEC earlier
 *   again=MSEC  is at once armed again
 *   rounds=     repeats, and lists how many naps there were in each round
 */

static ngx_int_t
probe_sleep(ngx_http_request_t *r)
{
    ngx_int_t            rc;
    probe_wait_t        *w;
    ngx_pool_cleanup_t  *cln;
    struct sockaddr_in   sin = { .sin_family = AF_INET };

    cln = ngx_pool_cleanup_add(r->pool, sizeof(probe_wait_t));
    w = memset(cln->data, 0, sizeof(probe_wait_t));
    cln->handler = probe_wait_cleanup;

    w->request = r;
    w->start = probe_usec();

    if (probe_arg(r, "port")) {
        sin.sin_port = htons(probe_arg(r, "port"));
        sin.sin_addr.s_addr = htonl(INADDR_LOOPBACK);

        w->peer.sockaddr = (struct sockaddr *) &sin;
        w->peer.socklen = sizeof(sin);
        w->peer.name = &r->uri;
        w->peer.get = ngx_event_get_peer;
        w->peer.log = r->connection->log;

        rc = ngx_event_connect_peer(&w->peer);

        if (rc != NGX_OK && rc != NGX_AGAIN) {
            return NGX_HTTP_BAD_GATEWAY;
        }

        w->peer.connection->data = w;
        w->peer.connection->read->handler = probe_wait_peer_handler;
        w->peer.connection->write->handler = probe_wait_peer_handler;
    }

    probe_event(&w->timer, probe_wait_timer_handler)->log = r->connection->log;
    probe_mark(r, &w->timer);

    if (probe_arg(r, "rival")) {
        probe_event(&w->rival, probe_wait_rival_handler);
        ngx_add_timer(&w->rival, probe_arg(r, "rival"));
        probe_nap(1000 * probe_arg(r, "pause"));
    }

    w->rounds = probe_arg(r, "rounds");

    if (w->rounds) {
        w->timer.handler = probe_wait_round_handler;
        w->naps = probe_naps;
        w->counts_end = w->counts;
    }

    ngx_add_timer(&w->timer, probe_arg(r, "ms"));

    if (probe_arg(r, "again")) {
        ngx_add_timer(&w->timer, probe_arg(r, "again"));
    }

    r->main->count++;

    return NGX_DONE;
}


static void
probe_count_handler(ngx_event_t *ev)
{
    probe_fired++;
    probe_spin(probe_timer_spin);
}


void
probe_arm_counted(ngx_uint_t n, ngx_msec_t delay)
{
    ngx_event_t  *ev;

    while (n--) {
        ev = ngx_palloc(ngx_cycle->pool, sizeof(ngx_event_t));
        ngx_add_timer(probe_event(ev, probe_count_handler), delay);
    }
}


/* "probe_at_start" arms three short timers, and one that disarm cancels */

void
probe_arm_at_start(void)
{
    probe_arm_counted(3, 50);
    ngx_add_timer(probe_event(&probe_long, probe_count_handler), 3600000);
}


static ngx_int_t
probe_disarm(ngx_http_request_t *r)
{
    ngx_del_timer(&probe_long);

    return probe_reply(r, "done");
}


/* arm?n=&ms=[&cancelable=1][&timer_spin=USEC] */

static ngx_int_t
probe_arm(ngx_http_request_t *r)
{
    ngx_int_t     i, n, ms, cancelable;
    ngx_event_t  *events;

    n = probe_arg(r, "n");
    ms = probe_arg(r, "ms");
    cancelable = probe_arg(r, "cancelable");
    probe_timer_spin = probe_arg(r, "timer_spin");

    events = ngx_palloc(ngx_cycle->pool, n * sizeof(ngx_event_t));
    probe_mark(r, probe_event(events, probe_count_handler));
    events->cancelable = cancelable;

    for (i = n - 1; i >= 0; i--) {
        events[i] = events[0];
        ngx_add_timer(&events[i], ms);
    }

    return probe_reply(r, "%P", ngx_pid);
}


static ngx_int_t
probe_count(ngx_http_request_t *r)
{
    return probe_reply(r, "%ui", probe_fired);
}


static ngx_int_t
probe_clock(ngx_http_request_t *r)
{
    return probe_reply(r, "%.3f", probe_usec() / 1000.0);
}


static void
probe_tick_arm(void)
{
    probe_tick_last = probe_usec();
    ngx_add_timer(&probe_tick, probe_tick_period);
    probe_tick_deadline = probe_tick.timer.key;
}


static void
probe_tick_handler(ngx_event_t *ev)
{
    uint64_t  now = probe_usec();

    probe_ticks_end = ngx_slprintf(probe_ticks_end,
                                   probe_ticks + sizeof(probe_ticks),
                                   "%uL %L\n", now - probe_tick_last,
                                   now - 1000 * probe_tick_deadline);
    probe_tick_arm();
}


/* tick?ms= starts a tick; ticks stops it, and lists intervals and lateness */

static ngx_int_t
probe_tick_start(ngx_http_request_t *r)
{
    probe_event(&probe_tick, probe_tick_handler)->cancelable = 1;
    probe_mark(r, &probe_tick);

    probe_tick_period = probe_arg(r, "ms");
    probe_ticks_end = probe_ticks;
    probe_tick_arm();

    return probe_reply(r, "started");
}


static ngx_int_t
probe_tick_stop(ngx_http_request_t *r)
{
    /* a tick that is overdue counts, however long it would have gone on */

    if (probe_usec() > 1000 * probe_tick_deadline) {
        probe_tick_handler(&probe_tick);
    }

    ngx_del_timer(&probe_tick);

    return probe_reply(r, "%*s", probe_ticks_end - probe_ticks, probe_ticks);
}


static ngx_uint_t
probe_fire_from_tree(ngx_rbtree_node_t *node)
{
    ngx_event_t  *ev;

    if (node == ngx_event_timer_rbtree.sentinel) {
        return 0;
    }

    ev = ngx_rbtree_data(node, ngx_event_t, timer);

    if (ev->handler != probe_count_handler) {
        return probe_fire_from_tree(node->left)
               || probe_fire_from_tree(node->right);
    }

    ngx_rbtree_delete(&ngx_event_timer_rbtree, node);
    ev->timer_set = 0;
    ev->handler(ev);

    return 1;
}


static void
probe_watcher_handler(ngx_event_t *ev)
{
    ngx_uint_t  n;

    ngx_close_connection(ev->data);

    for (n = 0; probe_fire_from_tree(ngx_event_timer_rbtree.root); n++) { }

    ngx_log_error(NGX_LOG_NOTICE, ngx_cycle->log, 0,
                  "probe: fired %ui timers from the tree", n);
}


/* watch: at shutdown, finds arm's timers by walking the tree, as Lua does */

static ngx_int_t
probe_watch(ngx_http_request_t *r)
{
    ngx_connection_t  *c;

    c = ngx_get_connection(socket(AF_UNIX, SOCK_DGRAM, 0), ngx_cycle->log);
    c->idle = 1;
    c->read->handler = probe_watcher_handler;

    return probe_reply(r, "watching");
}


probe_action_t  probe_timer_actions[] = {
    { "sleep", probe_sleep },
    { "arm", probe_arm },
    { "disarm", probe_disarm },
    { "count", probe_count },
    { "clock", probe_clock },
    { "tick", probe_tick_start },
    { "ticks", probe_tick_stop },
    { "watch", probe_watch },
    { NULL, NULL }
};
