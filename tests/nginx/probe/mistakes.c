
/*
 * Actions that make the mistakes that modules make.
 */


#include "probe.h"


static ngx_event_t  probe_events[2];


static void
probe_mistaken_handler(ngx_event_t *ev)
{
    ngx_log_error(NGX_LOG_NOTICE, ngx_cycle->log, 0, "probe: fired");
}


static ngx_event_t *
probe_armed(void *memory, ngx_msec_t delay)
{
    ngx_add_timer(probe_event(memory, probe_mistaken_handler), delay);

    return memory;
}


void
probe_arm_early(void)
{
    probe_armed(&probe_events[0], 10);
    probe_armed(&probe_events[1], 20);
}


static ngx_int_t
probe_cancel_early(ngx_http_request_t *r)
{
    if (probe_events[0].timer_set) {
        ngx_del_timer(&probe_events[0]);
    }

    probe_armed(&probe_events[1], 1);

    return probe_reply(r, "done");
}


static ngx_int_t
probe_cancel_twice(ngx_http_request_t *r)
{
    ngx_del_timer(probe_armed(probe_events, 50));
    ngx_del_timer(probe_events);

    return probe_reply(r, "done");
}


static ngx_int_t
probe_init_twice(ngx_http_request_t *r)
{
    probe_armed(probe_events, 50);
    ngx_event_timer_init(ngx_cycle->log);
    ngx_del_timer(probe_events);

    return probe_reply(r, "done");
}


static void
probe_arm_cleanup(void *data)
{
    probe_armed(data, 10);
}


/* teardown: arms an event inside the dying pool; with outside=1, elsewhere */

static ngx_int_t
probe_teardown(ngx_http_request_t *r)
{
    ngx_pool_cleanup_t  *cln;

    cln = ngx_pool_cleanup_add(r->pool, sizeof(ngx_event_t));
    cln->handler = probe_arm_cleanup;

    if (probe_arg(r, "outside")) {
        cln->data = probe_events;
    }

    return probe_reply(r, "done");
}


static ngx_int_t
probe_delay(ngx_http_request_t *r)
{
    probe_armed(probe_events, probe_arg(r, "ms"))->cancelable = 1;

    return probe_reply(r, "done");
}


static void
probe_endless_handler(ngx_event_t *ev)
{
    if (!ngx_exiting) {
        ngx_add_timer(ev, 0);
    }
}


static ngx_int_t
probe_endless(ngx_http_request_t *r)
{
    ngx_add_timer(probe_event(probe_events, probe_endless_handler), 0);

    return probe_reply(r, "done");
}


static ngx_int_t
probe_freed(ngx_http_request_t *r)
{
    ngx_free(probe_armed(ngx_alloc(sizeof(ngx_event_t), ngx_cycle->log), 10));

    return probe_reply(r, "done");
}


static ngx_int_t
probe_freed_with_pool(ngx_http_request_t *r)
{
    probe_armed(ngx_palloc(r->pool, sizeof(ngx_event_t)), 50);

    return probe_reply(r, "done");
}


/* an armed event's memory goes to a structure with an event further in */

static ngx_int_t
probe_reused(ngx_http_request_t *r)
{
    static _Alignas(64) u_char  memory[2 * sizeof(ngx_event_t)];

    probe_armed(memory, 10);
    probe_armed(memory + 16, 10);

    return probe_reply(r, "done");
}


static ngx_int_t
probe_zeroed(ngx_http_request_t *r)
{
    probe_armed(probe_events, 10);
    ngx_memzero(probe_events, sizeof(ngx_event_t));

    return probe_reply(r, "done");
}


/*
 * amid?fill=BYTE overwrites an armed event, and amid?free=1 frees one, among
 * nine sound timers with its deadline and beyond
 */

static ngx_int_t
probe_amid(ngx_http_request_t *r)
{
    ngx_event_t  *ev;

    probe_arm_counted(3, 50);
    ev = probe_armed(ngx_alloc(sizeof(ngx_event_t), ngx_cycle->log), 50);
    probe_arm_counted(3, 50);
    probe_arm_counted(3, 100);

    if (probe_arg(r, "free")) {
        ngx_free(ev);

    } else {
        ngx_memset(ev, probe_arg(r, "fill"), sizeof(ngx_event_t));
    }

    return probe_reply(r, "done");
}


static ngx_int_t
probe_copied(ngx_http_request_t *r)
{
    probe_events[1] = *probe_armed(probe_events, 10);
    ngx_del_timer(&probe_events[1]);

    return probe_reply(r, "done");
}


static void
probe_slow_handler(ngx_event_t *ev)
{
    usleep(150000);
}


/* the event's log has been freed, and its memory returned to the system */

static ngx_int_t
probe_lost_log(ngx_http_request_t *r)
{
    ngx_add_timer(probe_event(probe_events, probe_slow_handler), 10);

    probe_events->log = mmap(NULL, ngx_pagesize, PROT_NONE,
                             MAP_PRIVATE|MAP_ANONYMOUS, -1, 0);

    return probe_reply(r, "done");
}


static ngx_int_t
probe_no_handler(ngx_http_request_t *r)
{
    probe_armed(probe_events, 10)->handler = NULL;

    return probe_reply(r, "done");
}


/* these two are for showing that a sanitizer is on */

static ngx_int_t
probe_overflow(ngx_http_request_t *r)
{
    volatile int  n = INT_MAX;

    return probe_reply(r, "%d", n + (int) r->uri.len);
}


static ngx_int_t
probe_use_after_free(ngx_http_request_t *r)
{
    ngx_event_t  *volatile ev;

    ev = probe_event(ngx_alloc(sizeof(ngx_event_t), ngx_cycle->log), NULL);
    ngx_free(ev);

    /* the read is the library's, or the module's own with inline=1 */

    if (probe_arg(r, "inline")) {
        return probe_reply(r, "%d", ev->timer_set);
    }

    ngx_add_timer(ev, 1000);
    ngx_del_timer(ev);

    return probe_reply(r, "done");
}


probe_action_t  probe_mistake_actions[] = {
    { "cancel_early", probe_cancel_early },
    { "cancel_twice", probe_cancel_twice },
    { "init_twice", probe_init_twice },
    { "teardown", probe_teardown },
    { "delay", probe_delay },
    { "endless", probe_endless },
    { "freed", probe_freed },
    { "freed_with_pool", probe_freed_with_pool },
    { "reused", probe_reused },
    { "zeroed", probe_zeroed },
    { "amid", probe_amid },
    { "copied", probe_copied },
    { "lost_log", probe_lost_log },
    { "no_handler", probe_no_handler },
    { "overflow", probe_overflow },
    { "use_after_free", probe_use_after_free },
    { NULL, NULL }
};
