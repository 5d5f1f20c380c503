
/*
 * Actions that put the worker itself in a difficult state.
 */


#include "probe.h"


static ngx_int_t
probe_no_descriptors(ngx_http_request_t *r)
{
    struct rlimit  none = { 0, 0 };

    if (setrlimit(RLIMIT_NOFILE, &none) == -1) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }

    return probe_reply(r, "done");
}


/* allows this worker no more connections than it has */

static ngx_int_t
probe_no_connections(ngx_http_request_t *r)
{
    ngx_cycle->free_connections = NULL;
    ngx_cycle->free_connection_n = 0;

    /* the request stays, so that its connection is neither freed nor reused */

    ngx_log_error(NGX_LOG_NOTICE, ngx_cycle->log, 0, "probe: full");
    r->main->count++;

    return NGX_DONE;
}


static ngx_int_t
probe_quit(ngx_http_request_t *r)
{
    raise(SIGQUIT);

    return probe_reply(r, "done");
}


static ngx_int_t (*probe_next_process_events)(ngx_cycle_t *cycle,
    ngx_msec_t timer, ngx_uint_t flags);


static ngx_int_t
probe_pass_events(ngx_cycle_t *cycle, ngx_msec_t timer, ngx_uint_t flags)
{
    return probe_next_process_events(cycle, timer, flags);
}


/* wraps the event method, as profilers do */

static ngx_int_t
probe_wrap(ngx_http_request_t *r)
{
    probe_next_process_events = ngx_event_actions.process_events;
    ngx_event_actions.process_events = probe_pass_events;

    return probe_reply(r, "done");
}


static ngx_int_t
probe_process_events(ngx_cycle_t *cycle, ngx_msec_t timer, ngx_uint_t flags)
{
    ngx_int_t  rc;

    ngx_event_actions.process_events = probe_next_process_events;

    rc = ngx_process_events(cycle, timer, flags);

    raise(SIGQUIT);

    return rc;
}


/* the signal comes after the next iteration's last look at ngx_quit */

static ngx_int_t
probe_quit_late(ngx_http_request_t *r)
{
    probe_next_process_events = ngx_event_actions.process_events;
    ngx_event_actions.process_events = probe_process_events;

    probe_arm_counted(1, 10);

    return probe_reply(r, "done");
}


probe_action_t  probe_worker_actions[] = {
    { "no_descriptors", probe_no_descriptors },
    { "no_connections", probe_no_connections },
    { "quit", probe_quit },
    { "quit_late", probe_quit_late },
    { "wrap", probe_wrap },
    { NULL, NULL }
};
