
/*
 * The directives of the "events" block, and the start of the loop in each
 * process.
 */


#include "ngx_evcore_glue.h"


typedef struct {
    ngx_uint_t  prompt;
    ngx_uint_t  rbtree;
    ngx_uint_t  balance;
    ngx_uint_t  ledger;
    ngx_msec_t  stall_threshold;
} ngx_event_evcore_conf_t;


static ngx_int_t ngx_event_evcore_init_module(ngx_cycle_t *cycle);
static ngx_int_t ngx_event_evcore_init_process(ngx_cycle_t *cycle);
static void ngx_event_evcore_exit_process(ngx_cycle_t *cycle);
static char *ngx_event_evcore_tree_walker(ngx_cycle_t *cycle);
static ngx_uint_t ngx_event_evcore_is_loaded(ngx_cycle_t *cycle, char *name);
static char *ngx_event_evcore_ledger(ngx_conf_t *cf, ngx_command_t *cmd,
    void *conf);
static char *ngx_event_evcore_stall_threshold(ngx_conf_t *cf,
    ngx_command_t *cmd, void *conf);
static void *ngx_event_evcore_create_conf(ngx_cycle_t *cycle);
static char *ngx_event_evcore_init_conf(ngx_cycle_t *cycle, void *conf);


static ngx_conf_enum_t  ngx_event_evcore_scheduling[] = {
    { ngx_string("prompt"), 1 },
    { ngx_string("stock"), 0 },
    { ngx_null_string, 0 }
};


static ngx_conf_enum_t  ngx_event_evcore_timers[] = {
    { ngx_string("wheel"), 0 },
    { ngx_string("rbtree"), 1 },
    { ngx_null_string, 0 }
};


static ngx_conf_enum_t  ngx_event_evcore_switch[] = {
    { ngx_string("on"), 1 },
    { ngx_string("off"), 0 },
    { ngx_null_string, 0 }
};


static ngx_command_t  ngx_event_evcore_commands[] = {

    { ngx_string("evcore_scheduling"),
      NGX_EVENT_CONF|NGX_CONF_TAKE1,
      ngx_evcore_set_choice,
      0,
      offsetof(ngx_event_evcore_conf_t, prompt),
      ngx_event_evcore_scheduling },

    { ngx_string("evcore_timers"),
      NGX_EVENT_CONF|NGX_CONF_TAKE1,
      ngx_evcore_set_choice,
      0,
      offsetof(ngx_event_evcore_conf_t, rbtree),
      ngx_event_evcore_timers },

    { ngx_string("evcore_balance"),
      NGX_EVENT_CONF|NGX_CONF_TAKE1,
      ngx_evcore_set_choice,
      0,
      offsetof(ngx_event_evcore_conf_t, balance),
      ngx_event_evcore_switch },

    { ngx_string("evcore_ledger"),
      NGX_EVENT_CONF|NGX_CONF_TAKE1,
      ngx_event_evcore_ledger,
      0,
      offsetof(ngx_event_evcore_conf_t, ledger),
      ngx_event_evcore_switch },

    { ngx_string("evcore_stall_threshold"),
      NGX_EVENT_CONF|NGX_CONF_TAKE1,
      ngx_event_evcore_stall_threshold,
      0,
      offsetof(ngx_event_evcore_conf_t, stall_threshold),
      NULL },

      ngx_null_command
};


/* "use" matches this name, so it is one that nobody will give it */

static ngx_str_t  ngx_event_evcore_name = ngx_string("evcore (not a method)");


static ngx_event_module_t  ngx_event_evcore_module_ctx = {
    .name = &ngx_event_evcore_name,
    .create_conf = ngx_event_evcore_create_conf,
    .init_conf = ngx_event_evcore_init_conf
};


ngx_module_t  ngx_event_evcore_module = {
    NGX_MODULE_V1,
    &ngx_event_evcore_module_ctx,          /* module context */
    ngx_event_evcore_commands,             /* module directives */
    NGX_EVENT_MODULE,                      /* module type */
    NULL,                                  /* init master */
    ngx_event_evcore_init_module,          /* init module */
    ngx_event_evcore_init_process,         /* init process */
    NULL,                                  /* init thread */
    NULL,                                  /* exit thread */
    ngx_event_evcore_exit_process,         /* exit process */
    NULL,                                  /* exit master */
    NGX_MODULE_V1_PADDING
};


static ngx_int_t
ngx_event_evcore_init_module(ngx_cycle_t *cycle)
{
    char                     *walker;
    ngx_event_evcore_conf_t  *ecf;

    ecf = ngx_event_get_conf(cycle->conf_ctx, ngx_event_evcore_module);
    walker = ngx_event_evcore_tree_walker(cycle);

    if (walker && !ecf->rbtree) {
        ngx_log_error(NGX_LOG_NOTICE, cycle->log, 0,
                      "evcore: using \"evcore_timers rbtree\" "
                      "because %s walks the timer tree", walker);
        ecf->rbtree = 1;
    }

    if (ngx_evcore_create_zone() != NGX_OK) {
        return NGX_ERROR;
    }

    return ngx_evcore_create_seats(ngx_evcore_balanced_workers(cycle));
}


/* 0 if connections are not balanced */

ngx_uint_t
ngx_evcore_balanced_workers(ngx_cycle_t *cycle)
{
    ngx_core_conf_t          *ccf;
    ngx_event_evcore_conf_t  *ecf;

    ccf = (ngx_core_conf_t *) ngx_get_conf(cycle->conf_ctx, ngx_core_module);
    ecf = ngx_event_get_conf(cycle->conf_ctx, ngx_event_evcore_module);

    if (ecf->prompt && ecf->balance && ccf->master
        && ccf->worker_processes > 1)
    {
        return ccf->worker_processes;
    }

    return 0;
}


static ngx_int_t
ngx_event_evcore_init_process(ngx_cycle_t *cycle)
{
    ngx_uint_t                worker, watched;
    struct rlimit             files;
    ngx_core_conf_t          *ccf;
    ngx_event_conf_t         *core;
    ngx_evcore_conf_t        *conf;
    ngx_evcore_settings_t     settings;
    ngx_event_evcore_conf_t  *ecf;

    ccf = (ngx_core_conf_t *) ngx_get_conf(cycle->conf_ctx, ngx_core_module);
    ecf = ngx_event_get_conf(cycle->conf_ctx, ngx_event_evcore_module);

    core = ngx_event_get_conf(cycle->conf_ctx, ngx_event_core_module);
    conf = (ngx_evcore_conf_t *) ngx_get_conf(cycle->conf_ctx,
                                              ngx_evcore_module);

    worker = ngx_process == NGX_PROCESS_WORKER
             || ngx_process == NGX_PROCESS_SINGLE;

    /* the cache loader and manager serve nobody, and block by design */

    watched = worker;

#ifdef HAVE_PRIVILEGED_PROCESS_PATCH
    watched |= ngx_is_privileged_agent;
#endif

    if (getrlimit(RLIMIT_NOFILE, &files) == -1) {
        ngx_log_error(NGX_LOG_EMERG, cycle->log, ngx_errno,
                      "evcore: getrlimit(RLIMIT_NOFILE) failed");
        return NGX_ERROR;
    }

    ngx_memzero(&settings, sizeof(ngx_evcore_settings_t));

#if !(NGX_EVCORE)
    settings.module = 1;
#endif

    settings.prompt = ecf->prompt;
    settings.rbtree = ecf->rbtree;
    settings.ledger = ecf->ledger;
    settings.multi_accept = core->multi_accept;
    settings.lag = conf->uses_lag;
    settings.epoll_events = ngx_evcore_epoll_events(cycle);
    settings.capacity = ngx_min(cycle->connection_n, files.rlim_cur);
    settings.timer_resolution = ccf->timer_resolution;
    settings.stall_threshold = watched ? ecf->stall_threshold : 0;
    settings.slot = worker ? (ngx_int_t) ngx_worker : -1;
    settings.process_slot = ngx_process_slot;

    /* the loop calls a listener's handler as often as this asks for */
    core->multi_accept = 0;

    ngx_evcore_watch_neighbours_sockets(cycle);
    ngx_evcore_start(cycle, &settings);

    return ngx_evcore_take_over_loop(cycle);
}


static void
ngx_event_evcore_exit_process(ngx_cycle_t *cycle)
{
    ngx_evcore_stop();
}


static char *
ngx_event_evcore_tree_walker(ngx_cycle_t *cycle)
{
    if (ngx_event_evcore_is_loaded(cycle, "ngx_http_debug_timer_module")) {
        return "ngx_http_debug_timer_module";
    }

    if (ngx_event_evcore_is_loaded(cycle, "ngx_lua_ipc_module")) {
        return "ngx_lua_ipc_module";
    }

    if (ngx_event_evcore_is_loaded(cycle, "ngx_wasm_core_module")
        && (ngx_event_evcore_is_loaded(cycle, "ngx_http_lua_module")
            || ngx_event_evcore_is_loaded(cycle, "ngx_stream_lua_module")))
    {
        return "ngx_wasm_module's Lua bridge";
    }

    return NULL;
}


static ngx_uint_t
ngx_event_evcore_is_loaded(ngx_cycle_t *cycle, char *name)
{
    ngx_uint_t  i;

    for (i = 0; cycle->modules[i]; i++) {
        if (ngx_strcmp(cycle->modules[i]->name, name) == 0) {
            return 1;
        }
    }

    return 0;
}


static char *
ngx_event_evcore_ledger(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    char  *rv;

    rv = ngx_evcore_set_choice(cf, cmd, conf);

#if !(NGX_EVCORE)
    if (rv == NGX_CONF_OK && ((ngx_event_evcore_conf_t *) conf)->ledger) {
        return "needs a patched nginx, for the module sees no timer cancelled";
    }
#endif

    return rv;
}


static char *
ngx_event_evcore_stall_threshold(ngx_conf_t *cf, ngx_command_t *cmd,
    void *conf)
{
    ngx_event_evcore_conf_t *ecf = conf;

    ngx_str_t  *value;

    value = cf->args->elts;

    if (ecf->stall_threshold == NGX_CONF_UNSET_MSEC
        && ngx_strcasecmp(value[1].data, (u_char *) "off") == 0)
    {
        ecf->stall_threshold = 0;
        return NGX_CONF_OK;
    }

    if (ecf->stall_threshold != NGX_CONF_UNSET_MSEC) {
        return "is duplicate";
    }

    if (ngx_conf_set_msec_slot(cf, cmd, conf) != NGX_CONF_OK) {
        ngx_conf_log_error(NGX_LOG_EMERG, cf, 0,
                           "invalid value \"%V\" in \"%V\" directive, it must "
                           "be a time, such as \"100ms\", or \"off\"",
                           &value[1], &cmd->name);
        return NGX_CONF_ERROR;
    }

    if (ecf->stall_threshold == 0) {
        return "must be at least 1ms, or \"off\"";
    }

    if (ngx_atoi(value[1].data, value[1].len) != NGX_ERROR) {
        ngx_conf_log_error(NGX_LOG_WARN, cf, 0,
                           "\"%V %V\" means %V seconds; write \"%Vms\" for "
                           "milliseconds", &cmd->name, &value[1], &value[1],
                           &value[1]);
    }

    return NGX_CONF_OK;
}


static void *
ngx_event_evcore_create_conf(ngx_cycle_t *cycle)
{
    ngx_event_evcore_conf_t  *ecf;

    ecf = ngx_palloc(cycle->pool, sizeof(ngx_event_evcore_conf_t));
    if (ecf == NULL) {
        return NULL;
    }

    ecf->prompt = NGX_CONF_UNSET_UINT;
    ecf->rbtree = NGX_CONF_UNSET_UINT;
    ecf->balance = NGX_CONF_UNSET_UINT;
    ecf->ledger = NGX_CONF_UNSET_UINT;
    ecf->stall_threshold = NGX_CONF_UNSET_MSEC;

    return ecf;
}


static char *
ngx_event_evcore_init_conf(ngx_cycle_t *cycle, void *conf)
{
    ngx_event_evcore_conf_t *ecf = conf;

    ngx_conf_init_uint_value(ecf->prompt, 1);
    ngx_conf_init_uint_value(ecf->rbtree, 0);
    ngx_conf_init_uint_value(ecf->balance, 1);
    ngx_conf_init_uint_value(ecf->ledger, 0);
    ngx_conf_init_msec_value(ecf->stall_threshold, 100);

    return NGX_CONF_OK;
}
