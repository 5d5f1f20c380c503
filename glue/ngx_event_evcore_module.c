
/*
 * The directives of the "events" block, and the start of the loop in each
 * process.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>


typedef struct {
    ngx_uint_t  prompt;
    ngx_uint_t  rbtree;
    ngx_msec_t  stall_threshold;
} ngx_event_evcore_conf_t;


static ngx_int_t ngx_event_evcore_init_module(ngx_cycle_t *cycle);
static ngx_int_t ngx_event_evcore_init_process(ngx_cycle_t *cycle);
static void ngx_event_evcore_exit_process(ngx_cycle_t *cycle);
static char *ngx_event_evcore_tree_walker(ngx_cycle_t *cycle);
static ngx_uint_t ngx_event_evcore_is_loaded(ngx_cycle_t *cycle, char *name);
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


static ngx_command_t  ngx_event_evcore_commands[] = {

    { ngx_string("evcore_scheduling"),
      NGX_EVENT_CONF|NGX_CONF_TAKE1,
      ngx_conf_set_enum_slot,
      0,
      offsetof(ngx_event_evcore_conf_t, prompt),
      ngx_event_evcore_scheduling },

    { ngx_string("evcore_timers"),
      NGX_EVENT_CONF|NGX_CONF_TAKE1,
      ngx_conf_set_enum_slot,
      0,
      offsetof(ngx_event_evcore_conf_t, rbtree),
      ngx_event_evcore_timers },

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

    return ngx_evcore_create_zone();
}


static ngx_int_t
ngx_event_evcore_init_process(ngx_cycle_t *cycle)
{
    ngx_uint_t                worker;
    ngx_core_conf_t          *ccf;
    ngx_evcore_settings_t     settings;
    ngx_event_evcore_conf_t  *ecf;

    ccf = (ngx_core_conf_t *) ngx_get_conf(cycle->conf_ctx, ngx_core_module);
    ecf = ngx_event_get_conf(cycle->conf_ctx, ngx_event_evcore_module);

    /* the cache loader and manager serve nobody, and block by design */

    worker = ngx_process == NGX_PROCESS_WORKER
             || ngx_process == NGX_PROCESS_SINGLE;

    settings.prompt = ecf->prompt;
    settings.rbtree = ecf->rbtree;
    settings.timer_resolution = ccf->timer_resolution;
    settings.stall_threshold = worker ? ecf->stall_threshold : 0;
    settings.slot = worker ? (ngx_int_t) ngx_worker : -1;

    ngx_evcore_start(cycle, &settings);

    return NGX_OK;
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
ngx_event_evcore_stall_threshold(ngx_conf_t *cf, ngx_command_t *cmd,
    void *conf)
{
    ngx_event_evcore_conf_t *ecf = conf;

    char       *rv;
    ngx_str_t  *value;

    value = cf->args->elts;

    if (ecf->stall_threshold == NGX_CONF_UNSET_MSEC
        && ngx_strcmp(value[1].data, "off") == 0)
    {
        ecf->stall_threshold = 0;
        return NGX_CONF_OK;
    }

    rv = ngx_conf_set_msec_slot(cf, cmd, conf);

    if (rv == NGX_CONF_OK && ecf->stall_threshold == 0) {
        return "must be at least 1ms, or \"off\"";
    }

    return rv;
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
    ecf->stall_threshold = NGX_CONF_UNSET_MSEC;

    return ecf;
}


static char *
ngx_event_evcore_init_conf(ngx_cycle_t *cycle, void *conf)
{
    ngx_event_evcore_conf_t *ecf = conf;

    ngx_conf_init_uint_value(ecf->prompt, 1);
    ngx_conf_init_uint_value(ecf->rbtree, 0);
    ngx_conf_init_msec_value(ecf->stall_threshold, 100);

    return NGX_CONF_OK;
}
