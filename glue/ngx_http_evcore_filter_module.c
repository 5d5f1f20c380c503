
/*
 * Makes a long response give way to other work.
 *
 * nginx filters a response for as long as the client takes it, so one that
 * is compressed for a fast client can keep the worker for seconds.  This
 * filter comes just after the copy filter, and stops whichever loop feeds it.
 */


#include "ngx_evcore_glue.h"

#include <ngx_http.h>


typedef struct {
    ngx_chain_t  *held;
} ngx_http_evcore_filter_ctx_t;


static ngx_uint_t ngx_http_evcore_is_reading(ngx_http_upstream_t *u);
static ngx_uint_t ngx_http_evcore_can_hold(ngx_http_request_t *r,
    ngx_chain_t *in);
static ngx_int_t ngx_http_evcore_filter_init(ngx_conf_t *cf);


extern ngx_module_t  ngx_http_copy_filter_module;


static ngx_http_module_t  ngx_http_evcore_filter_module_ctx = {
    .postconfiguration = ngx_http_evcore_filter_init
};


ngx_module_t  ngx_http_evcore_filter_module = {
    NGX_MODULE_V1,
    &ngx_http_evcore_filter_module_ctx,    /* module context */
    NULL,                                  /* module directives */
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


static ngx_http_output_body_filter_pt   ngx_http_next_body_filter;
static ngx_http_request_body_filter_pt  ngx_http_next_request_body_filter;


static ngx_int_t
ngx_http_evcore_body_filter(ngx_http_request_t *r, ngx_chain_t *in)
{
    ngx_int_t                      rc;
    ngx_chain_t                   *cl, *held;
    ngx_event_t                   *rev, *wev;
    ngx_http_evcore_filter_ctx_t  *ctx;

    wev = r->connection->write;

    if (r->http_version == NGX_HTTP_VERSION_20 && wev->timer_set) {
        ngx_evcore_note_progress(wev);
    }

    ctx = ngx_http_get_module_ctx(r, ngx_http_evcore_filter_module);

    if (ngx_http_evcore_is_reading(r->upstream)) {
        rev = r->upstream->peer.connection->read;

        if (in && rev->ready && ngx_evcore_should_yield()) {
            ngx_evcore_read_later(rev);
        }

    } else if (ngx_http_evcore_can_hold(r, in) && ngx_evcore_should_yield()) {

        if (ctx == NULL) {
            ctx = ngx_pcalloc(r->pool, sizeof(ngx_http_evcore_filter_ctx_t));
            if (ctx == NULL) {
                return NGX_ERROR;
            }

            ngx_http_set_ctx(r, ctx, ngx_http_evcore_filter_module);
        }

        if (ngx_chain_add_copy(r->pool, &ctx->held, in) != NGX_OK) {
            return NGX_ERROR;
        }

        ngx_post_event(wev, &ngx_posted_next_events);

        return NGX_AGAIN;
    }

    if (ctx == NULL || ctx->held == NULL) {
        return ngx_http_next_body_filter(r, in);
    }

    held = ctx->held;
    ctx->held = NULL;

    if (ngx_chain_add_copy(r->pool, &held, in) != NGX_OK) {
        return NGX_ERROR;
    }

    rc = ngx_http_next_body_filter(r, held);

    while (held) {
        cl = held;
        held = held->next;
        ngx_free_chain(r->pool, cl);
    }

    return rc;
}


static ngx_uint_t
ngx_http_evcore_is_reading(ngx_http_upstream_t *u)
{
    if (u == NULL || u->peer.connection == NULL) {
        return 0;
    }

    return !u->buffering || u->pipe == NULL
           || !(u->pipe->upstream_done || u->pipe->upstream_eof
                || u->pipe->upstream_error);
}


/*
 * The copy filter stops reading a file while its buffers are not taken, just
 * as if the client were slow.  It must have more to read, for then the request
 * is known to be unfinished and the next write event calls the filters again.
 */

static ngx_uint_t
ngx_http_evcore_can_hold(ngx_http_request_t *r, ngx_chain_t *in)
{
    ngx_connection_t        *c;
    ngx_output_chain_ctx_t  *copy;

    if (in == NULL || in->buf->tag != &ngx_http_copy_filter_module) {
        return 0;
    }

    c = r->connection;
    copy = ngx_http_get_module_ctx(r, ngx_http_copy_filter_module);

    return copy && copy->in && c->data == r
           && c->write->ready && !c->write->delayed;
}


/* an HTTP/2 stream's events are in no connection, so the loop cannot tell */

static ngx_int_t
ngx_http_evcore_request_body_filter(ngx_http_request_t *r, ngx_chain_t *in)
{
    if (r->http_version == NGX_HTTP_VERSION_20) {
        ngx_evcore_note_progress(r->connection->read);
    }

    return ngx_http_next_request_body_filter(r, in);
}


static ngx_int_t
ngx_http_evcore_filter_init(ngx_conf_t *cf)
{
    ngx_http_next_body_filter = ngx_http_top_body_filter;
    ngx_http_top_body_filter = ngx_http_evcore_body_filter;

    ngx_http_next_request_body_filter = ngx_http_top_request_body_filter;
    ngx_http_top_request_body_filter = ngx_http_evcore_request_body_filter;

    return NGX_OK;
}
