
/*
 * In stream: the $evcore_loop_lag variable, and a filter that makes a fast
 * session give way.  Stream may be a dynamic module that is loaded later or
 * never, so its symbols are looked up as they are needed.
 */


#include "ngx_evcore_variable.h"

#include <ngx_stream.h>


typedef ngx_stream_variable_t *(*ngx_stream_evcore_add_variable_pt)(
    ngx_conf_t *cf, ngx_str_t *name, ngx_uint_t flags);


static ngx_int_t ngx_stream_evcore_loop_lag(ngx_stream_session_t *s,
    ngx_stream_variable_value_t *v, uintptr_t data);
static ngx_int_t ngx_stream_evcore_add_variables(ngx_conf_t *cf);
static ngx_int_t ngx_stream_evcore_init_process(ngx_cycle_t *cycle);


static ngx_stream_module_t  ngx_stream_evcore_module_ctx = {
    .postconfiguration = ngx_stream_evcore_add_variables
};


ngx_module_t  ngx_stream_evcore_module = {
    NGX_MODULE_V1,
    &ngx_stream_evcore_module_ctx,         /* module context */
    NULL,                                  /* module directives */
    NGX_STREAM_MODULE,                     /* module type */
    NULL,                                  /* init master */
    NULL,                                  /* init module */
    ngx_stream_evcore_init_process,        /* init process */
    NULL,                                  /* init thread */
    NULL,                                  /* exit thread */
    NULL,                                  /* exit process */
    NULL,                                  /* exit master */
    NGX_MODULE_V1_PADDING
};


static ngx_stream_filter_pt  ngx_stream_next_filter;


static ngx_int_t
ngx_stream_evcore_filter(ngx_stream_session_t *s, ngx_chain_t *in,
    ngx_uint_t from_upstream)
{
    ngx_event_t       *rev;
    ngx_connection_t  *c, *pc;

    c = s->connection;
    pc = s->upstream ? s->upstream->peer.connection : NULL;

    if (pc == NULL) {
        return ngx_stream_next_filter(s, in, from_upstream);
    }

    /* one timer guards both peers, and a datagram has no event of its own */

    ngx_evcore_note_progress(c->write);

    /* the proxy reads for as long as this is ready */

    rev = from_upstream ? pc->read : c->read;

    if (in && c->type == SOCK_STREAM && rev->ready
        && ngx_evcore_should_yield())
    {
        ngx_evcore_read_later(rev);
    }

    return ngx_stream_next_filter(s, in, from_upstream);
}


/* stream's own filter, which ends the chain, may be configured after ours */

static ngx_int_t
ngx_stream_evcore_init_process(ngx_cycle_t *cycle)
{
    ngx_stream_filter_pt  *top;

    top = dlsym(RTLD_DEFAULT, "ngx_stream_top_filter");

    if (top && *top) {
        ngx_stream_next_filter = *top;
        *top = ngx_stream_evcore_filter;
    }

    return NGX_OK;
}


static ngx_int_t
ngx_stream_evcore_loop_lag(ngx_stream_session_t *s,
    ngx_stream_variable_value_t *v, uintptr_t data)
{
    return ngx_evcore_loop_lag_value(s->connection->pool, v,
                                 ngx_evcore_connection_lag(s->connection, 1));
}


static ngx_int_t
ngx_stream_evcore_add_variables(ngx_conf_t *cf)
{
    ngx_stream_variable_t              *var;
    ngx_stream_evcore_add_variable_pt   add_variable;

    /* only stream calls this, so it is there */

    add_variable = (ngx_stream_evcore_add_variable_pt)
                       dlsym(RTLD_DEFAULT, "ngx_stream_add_variable");

    var = add_variable(cf, &ngx_evcore_loop_lag_name,
                       NGX_STREAM_VAR_NOCACHEABLE);
    if (var == NULL) {
        return NGX_ERROR;
    }

    var->get_handler = ngx_stream_evcore_loop_lag;

    return NGX_OK;
}
