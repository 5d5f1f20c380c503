
/*
 * The $evcore_loop_lag variable in stream.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_stream.h>

#include "ngx_evcore_variable.h"


static ngx_int_t ngx_stream_evcore_loop_lag(ngx_stream_session_t *s,
    ngx_stream_variable_value_t *v, uintptr_t data);
static ngx_int_t ngx_stream_evcore_add_variables(ngx_conf_t *cf);


static ngx_stream_module_t  ngx_stream_evcore_module_ctx = {
    .preconfiguration = ngx_stream_evcore_add_variables
};


ngx_module_t  ngx_stream_evcore_module = {
    NGX_MODULE_V1,
    &ngx_stream_evcore_module_ctx,         /* module context */
    NULL,                                  /* module directives */
    NGX_STREAM_MODULE,                     /* module type */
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
ngx_stream_evcore_loop_lag(ngx_stream_session_t *s,
    ngx_stream_variable_value_t *v, uintptr_t data)
{
    return ngx_evcore_loop_lag_value(s->connection->pool, v);
}


static ngx_int_t
ngx_stream_evcore_add_variables(ngx_conf_t *cf)
{
    ngx_stream_variable_t  *var;

    var = ngx_stream_add_variable(cf, &ngx_evcore_loop_lag_name,
                                  NGX_STREAM_VAR_NOCACHEABLE);
    if (var == NULL) {
        return NGX_ERROR;
    }

    var->get_handler = ngx_stream_evcore_loop_lag;

    return NGX_OK;
}
