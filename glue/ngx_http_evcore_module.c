
/*
 * The "evcore_status" directive and the $evcore_loop_lag variable.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

#include "ngx_evcore_variable.h"


typedef struct {
    ngx_uint_t  format;
} ngx_http_evcore_loc_conf_t;


static ngx_int_t ngx_http_evcore_status_handler(ngx_http_request_t *r);
static ngx_int_t ngx_http_evcore_send_page(void *data,
    const ngx_evcore_page_t *page);
static ngx_int_t ngx_http_evcore_loop_lag(ngx_http_request_t *r,
    ngx_http_variable_value_t *v, uintptr_t data);
static ngx_int_t ngx_http_evcore_add_variables(ngx_conf_t *cf);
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
    NULL,                                  /* postconfiguration */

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
    return ngx_evcore_loop_lag_value(r->pool, v);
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

    return ngx_conf_set_enum_slot(cf, cmd, conf);
}
