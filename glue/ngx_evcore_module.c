
/*
 * Attaches the library to nginx.  This is a core module so that it hands over
 * nginx's addresses and layouts before any configuration is read, and so that
 * in each process it runs before the event loop is set up.
 */


#include "ngx_evcore_glue.h"

#include <ngx_evcore_host.h>


typedef ngx_int_t (*ngx_evcore_init_pt)(ngx_cycle_t *cycle, ngx_msec_t timer);
typedef ngx_int_t (*ngx_evcore_process_pt)(ngx_cycle_t *cycle,
    ngx_msec_t timer, ngx_uint_t flags);


static void *ngx_evcore_create_conf(ngx_cycle_t *cycle);
static ngx_int_t ngx_evcore_init_process(ngx_cycle_t *cycle);
static ngx_int_t ngx_evcore_init_epoll(ngx_cycle_t *cycle, ngx_msec_t timer);
static void ngx_evcore_signal_handler(int signo, siginfo_t *siginfo,
    void *ucontext);
static void ngx_evcore_log(ngx_uint_t level, ngx_log_t *log, int err,
    const uint8_t *text, size_t len);
static void ngx_evcore_unlock_accept_mutex(void);
static ngx_int_t ngx_evcore_call_method(ngx_cycle_t *cycle, ngx_msec_t timer,
    ngx_uint_t flags);
static ngx_uint_t ngx_evcore_is_plain_epoll(void);
static int ngx_evcore_epoll_wait(struct epoll_event *list, int size,
    int timeout);


extern ngx_module_t  ngx_epoll_module;

#define ngx_evcore_epoll_actions                                              \
    (((ngx_event_module_t *) ngx_epoll_module.ctx)->actions)


#if (NGX_EVCORE)

/* ngx_event_timer.c, which has it on stock, is not compiled */
ngx_rbtree_t  ngx_event_timer_rbtree;

#define ngx_evcore_method  ngx_process_events

#else

/* what the library has taken the place of */
static ngx_evcore_process_pt  ngx_evcore_method;

#ifdef HAVE_POSTED_DELAYED_EVENTS_PATCH
/* so that plain nginx loads OpenResty's build far enough to be told why not */
#pragma weak ngx_posted_delayed_events
#endif

#endif

static int                    ngx_evcore_epoll = -1;
static ngx_evcore_init_pt     ngx_evcore_next_init_epoll;
static ngx_evcore_process_pt  ngx_evcore_plain_epoll;

static sig_atomic_t           ngx_evcore_quit_signalled;
static struct sigaction       ngx_evcore_next_sigquit;
static struct sigaction       ngx_evcore_next_sigwinch;


static const ngx_evcore_loop_t  ngx_evcore_loop = {
    .clock_gettime = clock_gettime,
    .time_update = ngx_time_update,
    .event_timer_alarm = &ngx_event_timer_alarm,
    .quit = &ngx_quit,
    .quit_signalled = &ngx_evcore_quit_signalled,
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
    .process_events = ngx_evcore_call_method,
    .is_plain_epoll = ngx_evcore_is_plain_epoll,
    .epoll_wait = ngx_evcore_epoll_wait,

    .watch_listener = ngx_evcore_watch_listener,
    .wake_worker = ngx_evcore_wake_worker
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
    ngx_evcore_init_process,               /* init process */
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

#if !(NGX_EVCORE)
    if (ngx_evcore_check_binary(cycle) != NGX_OK) {
        return NULL;
    }
#endif

    if (d.host.version == NULL) {
        ngx_evcore_plain_epoll = ngx_evcore_epoll_actions.process_events;

        ngx_evcore_describe_host(&d);

        d.host.log = ngx_evcore_log;
        d.host.event_loop = &ngx_evcore_loop;

        if (ngx_evcore_attach(&d.host) != NGX_OK) {
            return NULL;
        }
    }

    return ngx_pcalloc(cycle->pool, sizeof(ngx_evcore_conf_t));
}


/* the master is left as it is, so a reload can take the module away */

static ngx_int_t
ngx_evcore_init_process(ngx_cycle_t *cycle)
{
    ngx_evcore_next_init_epoll = ngx_evcore_epoll_actions.init;
    ngx_evcore_epoll_actions.init = ngx_evcore_init_epoll;

    return ngx_evcore_keep_neighbours_sockets(cycle);
}


/*
 * The epoll instance is in a static variable, and a chroot has no /proc.  But
 * it is the first descriptor that this opens, so it gets the lowest free one.
 */

static ngx_int_t
ngx_evcore_init_epoll(ngx_cycle_t *cycle, ngx_msec_t timer)
{
    int  fd;

    ngx_evcore_epoll_actions.init = ngx_evcore_next_init_epoll;

    fd = epoll_create1(0);

    if (fd != -1) {
        (void) close(fd);
    }

    if (ngx_evcore_next_init_epoll(cycle, timer) != NGX_OK) {
        return NGX_ERROR;
    }

    ngx_evcore_epoll = fd;

    return NGX_OK;
}


/* once ngx_event_process_init() has run */

ngx_int_t
ngx_evcore_take_over_loop(ngx_cycle_t *cycle)
{
    struct sigaction  sa;

#if !(NGX_EVCORE)
    Dl_info           info;

    /* an exiting process unloads its modules, while signals still come here */

    if (dladdr(&ngx_evcore_module, &info) == 0
        || dlopen(info.dli_fname, RTLD_NOW|RTLD_NOLOAD|RTLD_NODELETE) == NULL)
    {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, 0,
                      "evcore: the module could not be kept loaded");
        return NGX_ERROR;
    }

    ngx_evcore_method = ngx_process_events;
    ngx_process_events = ngx_evcore_process_events;
#endif

    ngx_memzero(&sa, sizeof(struct sigaction));

    sa.sa_sigaction = ngx_evcore_signal_handler;
    sa.sa_flags = SA_SIGINFO;

    if (sigaction(SIGQUIT, &sa, &ngx_evcore_next_sigquit) == -1
        || sigaction(SIGWINCH, &sa, &ngx_evcore_next_sigwinch) == -1)
    {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, ngx_errno,
                      "evcore: sigaction() failed");
        return NGX_ERROR;
    }

    return NGX_OK;
}


/*
 * nginx must not begin a graceful shutdown until the timers are in its tree,
 * or it would find none and exit at once.  A signal can come at any moment,
 * so nginx never sees its flag: the loop sets that again when all is ready.
 */

static void
ngx_evcore_signal_handler(int signo, siginfo_t *siginfo, void *ucontext)
{
    struct sigaction  *next;

    next = signo == SIGQUIT ? &ngx_evcore_next_sigquit
                            : &ngx_evcore_next_sigwinch;

    if (next->sa_flags & SA_SIGINFO) {
        next->sa_sigaction(signo, siginfo, ucontext);

    } else if (next->sa_handler != SIG_DFL && next->sa_handler != SIG_IGN) {
        next->sa_handler(signo);
    }

    if (ngx_quit) {
        ngx_quit = 0;
        ngx_evcore_quit_signalled = 1;
    }
}


ngx_uint_t
ngx_evcore_epoll_events(ngx_cycle_t *cycle)
{
    char           *conf;
    ngx_command_t  *cmd;

    conf = ngx_event_get_conf(cycle->conf_ctx, ngx_epoll_module);

    for (cmd = ngx_epoll_module.commands; cmd->name.len; cmd++) {
        if (ngx_strcmp(cmd->name.data, "epoll_events") == 0) {
            return *(ngx_uint_t *) (conf + cmd->offset);
        }
    }

    return 512;
}


/* ngx_conf_set_enum_slot() for two values, with a message that names them */

char *
ngx_evcore_set_choice(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_str_t        *value;
    ngx_conf_enum_t  *e;

    value = cf->args->elts;

    for (e = cmd->post; e->name.len; e++) {
        if (ngx_strcasecmp(e->name.data, value[1].data) == 0) {
            return ngx_conf_set_enum_slot(cf, cmd, conf);
        }
    }

    e = cmd->post;

    ngx_conf_log_error(NGX_LOG_EMERG, cf, 0,
                       "invalid value \"%V\" in \"%V\" directive, "
                       "it must be \"%V\" or \"%V\"",
                       &value[1], &cmd->name, &e[0].name, &e[1].name);

    return NGX_CONF_ERROR;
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
ngx_evcore_call_method(ngx_cycle_t *cycle, ngx_msec_t timer, ngx_uint_t flags)
{
    return ngx_evcore_method(cycle, timer, flags);
}


static ngx_uint_t
ngx_evcore_is_plain_epoll(void)
{
#if (NGX_SSL && NGX_SSL_ASYNC)
    /* Tengine's epoll has a third kind of event, so it dispatches them */
    return 0;
#else
    return ngx_evcore_method == ngx_evcore_plain_epoll
           && ngx_evcore_epoll != -1;
#endif
}


static int
ngx_evcore_epoll_wait(struct epoll_event *list, int size, int timeout)
{
    return epoll_wait(ngx_evcore_epoll, list, size, timeout);
}
