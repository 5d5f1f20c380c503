
/*
 * Hands nginx's addresses and layouts to the library.  This is a core module
 * so that it happens before any configuration is read.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>
#include <ngx_evcore_host.h>


/* the patch adds these two to ngx_epoll_module.c, whose state is static */

ngx_uint_t ngx_evcore_epoll_events(void);
int ngx_evcore_epoll_wait(struct epoll_event *list, int size, int timeout);


static void *ngx_evcore_create_conf(ngx_cycle_t *cycle);
static void ngx_evcore_log(ngx_uint_t level, ngx_log_t *log, int err,
    const uint8_t *text, size_t len);
static void ngx_evcore_unlock_accept_mutex(void);
static ngx_int_t ngx_evcore_process_events(ngx_cycle_t *cycle,
    ngx_msec_t timer, ngx_uint_t flags);
static ngx_uint_t ngx_evcore_plain_epoll_events(void);


/* ngx_event_timer.c, which has it on stock, is not compiled */

ngx_rbtree_t  ngx_event_timer_rbtree;


static const ngx_evcore_loop_t  ngx_evcore_loop = {
    .clock_gettime = clock_gettime,
    .time_update = ngx_time_update,
    .event_timer_alarm = &ngx_event_timer_alarm,
    .quit = &ngx_quit,
    .exiting = &ngx_exiting,

    .posted_events = &ngx_posted_events,
    .posted_accept_events = &ngx_posted_accept_events,
    .posted_next_events = &ngx_posted_next_events,
#ifdef HAVE_POSTED_DELAYED_EVENTS_PATCH
    .posted_delayed_events = &ngx_posted_delayed_events,
#endif
#if (T_NGX_HAVE_XUDP)
    .posted_commit = &ngx_posted_commit,
#endif

    .use_accept_mutex = &ngx_use_accept_mutex,
    .accept_mutex_held = &ngx_accept_mutex_held,
    .accept_mutex_delay = &ngx_accept_mutex_delay,
    .accept_disabled = &ngx_accept_disabled,
    .trylock_accept_mutex = ngx_trylock_accept_mutex,
    .unlock_accept_mutex = ngx_evcore_unlock_accept_mutex,

    .event_flags = &ngx_event_flags,
    .process_events = ngx_evcore_process_events,
    .epoll_events = ngx_evcore_plain_epoll_events,
    .epoll_wait = ngx_evcore_epoll_wait
};


static ngx_core_module_t  ngx_evcore_module_ctx = {
    ngx_string("evcore"),
    ngx_evcore_create_conf,
    NULL
};


ngx_module_t  ngx_evcore_module = {
    NGX_MODULE_V1,
    &ngx_evcore_module_ctx,                /* module context */
    NULL,                                  /* module directives */
    NGX_CORE_MODULE,                       /* module type */
    NULL,                                  /* init master */
    NULL,                                  /* init module */
    NULL,                                  /* init process */
    NULL,                                  /* init thread */
    NULL,                                  /* exit thread */
    NULL,                                  /* exit process */
    NULL,                                  /* exit master */
    NGX_MODULE_V1_PADDING
};


static void *
ngx_evcore_create_conf(ngx_cycle_t *cycle)
{
    static ngx_evcore_description_t  d;

    if (d.host.version == NULL) {
        ngx_evcore_describe_host(&d);

        d.host.log = ngx_evcore_log;
        d.host.event_loop = &ngx_evcore_loop;

        if (ngx_evcore_attach(&d.host) != NGX_OK) {
            return NULL;
        }
    }

    return &d;
}


static void
ngx_evcore_log(ngx_uint_t level, ngx_log_t *log, int err, const uint8_t *text,
    size_t len)
{
    if (log == NULL) {
        log = ngx_cycle->log;
    }

    if (level == NGX_LOG_DEBUG) {
        ngx_log_debug2(NGX_LOG_DEBUG_ALL, log, err, "%*s", len, text);

    } else {
        ngx_log_error(level, log, err, "%*s", len, text);
    }
}


static void
ngx_evcore_unlock_accept_mutex(void)
{
    ngx_shmtx_unlock(&ngx_accept_mutex);
}


static ngx_int_t
ngx_evcore_process_events(ngx_cycle_t *cycle, ngx_msec_t timer,
    ngx_uint_t flags)
{
    return ngx_process_events(cycle, timer, flags);
}


static ngx_uint_t
ngx_evcore_plain_epoll_events(void)
{
#if (NGX_SSL && NGX_SSL_ASYNC)
    /* Tengine's epoll has a third kind of event, so it dispatches them */
    return 0;
#else
    return ngx_evcore_epoll_events();
#endif
}
