
/*
 * The "evcore_status" directive and the $evcore_loop_lag variable.
 */


#include "ngx_evcore_variable.h"

#include <ngx_http.h>


typedef struct {
    ngx_uint_t  format;
} ngx_http_evcore_loc_conf_t;


typedef struct {
    /* the request's wait until its header was read, and its connection's */
    ngx_msec_t  lag;
    ngx_msec_t  connection_lag;
} ngx_http_evcore_ctx_t;


static ngx_int_t ngx_http_evcore_status_handler(ngx_http_request_t *r);
static ngx_int_t ngx_http_evcore_send_page(void *data,
    const ngx_evcore_page_t *page);
static ngx_int_t ngx_http_evcore_loop_lag(ngx_http_request_t *r,
    ngx_http_variable_value_t *v, uintptr_t data);
static ngx_int_t ngx_http_evcore_add_variables(ngx_conf_t *cf);
static ngx_msec_t ngx_http_evcore_current_lag(ngx_http_request_t *r);
static ngx_int_t ngx_http_evcore_note_lag(ngx_http_request_t *r);
static ngx_int_t ngx_http_evcore_init(ngx_conf_t *cf);
static void *ngx_http_evcore_create_loc_conf(ngx_conf_t *cf);
static char *ngx_http_evcore_merge_loc_conf(ngx_conf_t *cf, void *parent,
    void *child);
static char *ngx_http_evcore_status(ngx_conf_t *cf, ngx_command_t *cmd,
    void *conf);


static ngx_conf_enum_t  ngx_http_evcore_formats[] = {
    { ngx_string("json"), NGX_EVCORE_STATUS_JSON },
    { ngx_string("prometheus"), NGX_EVCORE_STATUS_PROMETHEUS },
    { ngx_null_string, 0 }
};


static ngx_command_t  ngx_http_evcore_commands[] = {

    { ngx_string("evcore_status"),
      NGX_HTTP_LOC_CONF|NGX_CONF_TAKE1,
      ngx_http_evcore_status,
      NGX_HTTP_LOC_CONF_OFFSET,
      offsetof(ngx_http_evcore_loc_conf_t, format),
      ngx_http_evcore_formats },

      ngx_null_command
};


static ngx_http_module_t  ngx_http_evcore_module_ctx = {
    ngx_http_evcore_add_variables,         /* preconfiguration */
    ngx_http_evcore_init,                  /* postconfiguration */

    NULL,                                  /* create main configuration */
    NULL,                                  /* init main configuration */

    NULL,                                  /* create server configuration */
    NULL,                                  /* merge server configuration */

    ngx_http_evcore_create_loc_conf,       /* create location configuration */
    ngx_http_evcore_merge_loc_conf         /* merge location configuration */
};


ngx_module_t  ngx_http_evcore_module = {
    NGX_MODULE_V1,
    &ngx_http_evcore_module_ctx,           /* module context */
    ngx_http_evcore_commands,              /* module directives */
    NGX_HTTP_MODULE,                       /* module type */
    NULL,                                  /* init master */
    NULL,                                  /* init module */
    NULL,                                  /* init process */
    NULL,                                  /* init thread */
    NULL,                                  /* exit thread */
    NULL,                                  /* exit process */
    NULL,                                  /* exit master */
    NGX_MODULE_V1_PADDING
};


static ngx_int_t
ngx_http_evcore_status_handler(ngx_http_request_t *r)
{
    ngx_http_evcore_loc_conf_t  *elcf;

    if (!(r->method & (NGX_HTTP_GET|NGX_HTTP_HEAD))) {
        return NGX_HTTP_NOT_ALLOWED;
    }

    elcf = ngx_http_get_module_loc_conf(r, ngx_http_evcore_module);

    return ngx_evcore_status(elcf->format, ngx_http_evcore_send_page, r);
}


static ngx_int_t
ngx_http_evcore_send_page(void *data, const ngx_evcore_page_t *page)
{
    ngx_http_request_t *r = data;

    ngx_str_t                 type;
    ngx_http_complex_value_t  body;

    ngx_memzero(&body, sizeof(ngx_http_complex_value_t));

    body.value.len = page->body_len;
    body.value.data = ngx_pnalloc(r->pool, page->body_len);
    if (body.value.data == NULL) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }

    ngx_memcpy(body.value.data, page->body, page->body_len);

    type.len = page->content_type_len;
    type.data = (u_char *) page->content_type;

    return ngx_http_send_response(r, NGX_HTTP_OK, &type, &body);
}


static ngx_int_t
ngx_http_evcore_loop_lag(ngx_http_request_t *r, ngx_http_variable_value_t *v,
    uintptr_t data)
{
    ngx_msec_t              lag;
    ngx_http_evcore_ctx_t  *ctx;

    ctx = ngx_http_get_module_ctx(r->main, ngx_http_evcore_module);

    if (ctx == NULL) {
        lag = ngx_http_evcore_current_lag(r);

    } else if (r->main->http_version >= NGX_HTTP_VERSION_20) {
        /* the connection's later waits may be other streams' */
        lag = ctx->lag;

    } else {
        lag = ctx->lag + ngx_evcore_connection_lag(r->connection, 1)
              - ctx->connection_lag;
    }

    return ngx_evcore_loop_lag_value(r->pool, v, lag);
}


/* an HTTP/2 stream has no connection of its own */

static ngx_msec_t
ngx_http_evcore_current_lag(ngx_http_request_t *r)
{
    return r->main->http_version == NGX_HTTP_VERSION_20
           ? ngx_evcore_loop_lag()
           : ngx_evcore_connection_lag(r->connection, 0);
}


static ngx_int_t
ngx_http_evcore_note_lag(ngx_http_request_t *r)
{
    ngx_http_evcore_ctx_t  *ctx;

    ctx = ngx_palloc(r->pool, sizeof(ngx_http_evcore_ctx_t));
    if (ctx == NULL) {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }

    ctx->lag = ngx_http_evcore_current_lag(r);
    ctx->connection_lag = ngx_evcore_connection_lag(r->connection, 1);

    ngx_http_set_ctx(r, ctx, ngx_http_evcore_module);

    return NGX_DECLINED;
}


/* requests pay for the variable only where the configuration names it */

static ngx_int_t
ngx_http_evcore_init(ngx_conf_t *cf)
{
    ngx_uint_t                  i;
    ngx_evcore_conf_t          *conf;
    ngx_http_variable_t        *v;
    ngx_http_handler_pt        *h;
    ngx_http_core_main_conf_t  *cmcf;

    cmcf = ngx_http_conf_get_module_main_conf(cf, ngx_http_core_module);
    conf = (ngx_evcore_conf_t *) ngx_get_conf(cf->cycle->conf_ctx,
                                              ngx_evcore_module);
    v = cmcf->variables.elts;

    for (i = 0; i < cmcf->variables.nelts; i++) {
        if (v[i].name.len == ngx_evcore_loop_lag_name.len
            && ngx_strncmp(v[i].name.data, ngx_evcore_loop_lag_name.data,
                           v[i].name.len) == 0)
        {
            conf->uses_lag = 1;
        }
    }

    if (!conf->uses_lag) {
        return NGX_OK;
    }

    h = ngx_array_push(&cmcf->phases[NGX_HTTP_POST_READ_PHASE].handlers);
    if (h == NULL) {
        return NGX_ERROR;
    }

    *h = ngx_http_evcore_note_lag;

    return NGX_OK;
}


static ngx_int_t
ngx_http_evcore_add_variables(ngx_conf_t *cf)
{
    ngx_http_variable_t  *var;

    var = ngx_http_add_variable(cf, &ngx_evcore_loop_lag_name,
                                NGX_HTTP_VAR_NOCACHEABLE);
    if (var == NULL) {
        return NGX_ERROR;
    }

    var->get_handler = ngx_http_evcore_loop_lag;

    return NGX_OK;
}


static void *
ngx_http_evcore_create_loc_conf(ngx_conf_t *cf)
{
    ngx_http_evcore_loc_conf_t  *conf;

    conf = ngx_palloc(cf->pool, sizeof(ngx_http_evcore_loc_conf_t));
    if (conf == NULL) {
        return NULL;
    }

    conf->format = NGX_CONF_UNSET_UINT;

    return conf;
}


static char *
ngx_http_evcore_merge_loc_conf(ngx_conf_t *cf, void *parent, void *child)
{
    ngx_http_evcore_loc_conf_t *prev = parent;
    ngx_http_evcore_loc_conf_t *conf = child;

    /* an "if" block keeps its location's handler */

    ngx_conf_merge_uint_value(conf->format, prev->format, NGX_CONF_UNSET_UINT);

    return NGX_CONF_OK;
}


static char *
ngx_http_evcore_status(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *clcf;

    clcf = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);
    clcf->handler = ngx_http_evcore_status_handler;

    return ngx_evcore_set_choice(cf, cmd, conf);
}
