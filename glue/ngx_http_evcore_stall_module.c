
/*
 * Tells the library where a request keeps what a stall's report says of it.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

#include "ngx_evcore.h"


static ngx_int_t ngx_http_evcore_stall_init_process(ngx_cycle_t *cycle);


static ngx_http_module_t  ngx_http_evcore_stall_module_ctx;


ngx_module_t  ngx_http_evcore_stall_module = {
    NGX_MODULE_V1,
    .ctx = &ngx_http_evcore_stall_module_ctx,
    .type = NGX_HTTP_MODULE,
    .init_process = ngx_http_evcore_stall_init_process
};


static ngx_int_t
ngx_http_evcore_stall_init_process(ngx_cycle_t *cycle)
{
    ngx_evcore_http_layout_t  layout = {
        .log_request = offsetof(ngx_http_log_ctx_t, request),
        .log_current_request = offsetof(ngx_http_log_ctx_t, current_request),
        .main = offsetof(ngx_http_request_t, main),
        .request_line = offsetof(ngx_http_request_t, request_line),
        .uri = offsetof(ngx_http_request_t, uri),
        .host = offsetof(ngx_http_request_t, headers_in.server),
        .srv_conf = offsetof(ngx_http_request_t, srv_conf),
        .core_srv_conf = ngx_http_core_module.ctx_index * sizeof(void *),
        .server_name = offsetof(ngx_http_core_srv_conf_t, server_name)
    };

    /* without an "http" block, the module has no index */

    if (ngx_get_conf(cycle->conf_ctx, ngx_http_module)) {
        ngx_evcore_describe_http(&layout);
    }

    return NGX_OK;
}
