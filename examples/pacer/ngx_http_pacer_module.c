
/*
 * "pacer;" in a location sends ten frames, 20 ms apart.  It shows a pacing
 * timer, a timeout and a handler that gives way, in one source for stock nginx
 * and for both forms of ngx-evcore.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>


#ifndef NGX_EVCORE_API

/* built against stock headers: find ngx-evcore at run time, if it is there */

#define NGX_EVCORE_TIMER_PACING   1
#define NGX_EVCORE_TIMER_TIMEOUT  2

static void        (*mark_timer)(ngx_event_t *ev, ngx_uint_t kind);
static ngx_uint_t  (*should_yield)(void);

#define ngx_evcore_mark_timer(ev, kind)                                       \
    (mark_timer ? mark_timer(ev, kind) : (void) 0)

#define ngx_evcore_should_yield()  (should_yield && should_yield())

#endif


static ngx_int_t
ngx_http_pacer_init_process(ngx_cycle_t *cycle)
{
#ifndef NGX_EVCORE_API
    mark_timer = dlsym(RTLD_DEFAULT, "ngx_evcore_mark_timer");
    should_yield = dlsym(RTLD_DEFAULT, "ngx_evcore_should_yield");
#endif

    return NGX_OK;
}


#define NGX_HTTP_PACER_FRAMES   10
#define NGX_HTTP_PACER_ROWS     1000
#define NGX_HTTP_PACER_PERIOD   20
#define NGX_HTTP_PACER_SILENCE  5000


typedef struct {
    ngx_event_t  tick;
    ngx_event_t  render;
    ngx_event_t  silence;
    ngx_uint_t   frame;
    ngx_uint_t   row;
    uint32_t     picture;
} ngx_http_pacer_ctx_t;


static char *ngx_http_pacer(ngx_conf_t *cf, ngx_command_t *cmd, void *conf);


static ngx_command_t  ngx_http_pacer_commands[] = {
    { ngx_string("pacer"), NGX_HTTP_LOC_CONF|NGX_CONF_NOARGS, ngx_http_pacer,
      0, 0, NULL },
    ngx_null_command
};


static ngx_http_module_t  ngx_http_pacer_module_ctx;


ngx_module_t  ngx_http_pacer_module = {
    NGX_MODULE_V1,
    .ctx = &ngx_http_pacer_module_ctx,
    .commands = ngx_http_pacer_commands,
    .type = NGX_HTTP_MODULE,
    .init_process = ngx_http_pacer_init_process
};


static void
ngx_http_pacer_finalize(ngx_connection_t *c, ngx_int_t rc)
{
    ngx_http_finalize_request(c->data, rc);
    ngx_http_run_posted_requests(c);
}


static void
ngx_http_pacer_render(ngx_event_t *ev)
{
    ngx_connection_t *c = ev->data;

    ngx_buf_t             *b;
    ngx_chain_t            out;
    ngx_http_request_t    *r;
    ngx_http_pacer_ctx_t  *ctx;

    r = c->data;
    ctx = ngx_http_get_module_ctx(r, ngx_http_pacer_module);

    /* long work: ask after each unit, and go on in the next iteration */

    while (ctx->row++ < NGX_HTTP_PACER_ROWS) {
        ctx->picture = ngx_hash(ctx->picture, ctx->row);

        if (ngx_evcore_should_yield()) {
            ngx_post_event(&ctx->render, &ngx_posted_next_events);
            return;
        }
    }

    b = ngx_create_temp_buf(r->pool, 64);
    if (b == NULL) {
        ngx_http_pacer_finalize(c, NGX_ERROR);
        return;
    }

    ctx->row = 0;
    b->last = ngx_sprintf(b->pos, "frame %ui %xD\n", ++ctx->frame, ctx->picture);
    b->last_buf = (ctx->frame == NGX_HTTP_PACER_FRAMES);
    b->flush = 1;

    out.buf = b;
    out.next = NULL;

    if (ngx_http_output_filter(r, &out) == NGX_ERROR) {
        ngx_http_pacer_finalize(c, NGX_ERROR);

    } else if (ctx->frame == NGX_HTTP_PACER_FRAMES) {
        ngx_http_pacer_finalize(c, NGX_OK);

    } else {
        if (!c->buffered) {
            ngx_add_timer(&ctx->silence, NGX_HTTP_PACER_SILENCE);
        }

        ngx_add_timer(&ctx->tick, NGX_HTTP_PACER_PERIOD);
    }
}


static void
ngx_http_pacer_give_up(ngx_event_t *ev)
{
    ngx_http_pacer_finalize(ev->data, NGX_HTTP_REQUEST_TIME_OUT);
}


static void
ngx_http_pacer_cleanup(void *data)
{
    ngx_http_pacer_ctx_t *ctx = data;

    if (ctx->tick.timer_set) {
        ngx_del_timer(&ctx->tick);
    }

    if (ctx->silence.timer_set) {
        ngx_del_timer(&ctx->silence);
    }

    if (ctx->render.posted) {
        ngx_delete_posted_event(&ctx->render);
    }
}


static ngx_int_t
ngx_http_pacer_handler(ngx_http_request_t *r)
{
    ngx_int_t              rc;
    ngx_pool_cleanup_t    *cln;
    ngx_http_pacer_ctx_t  *ctx;

    if (r != r->main) {
        return NGX_HTTP_NOT_ALLOWED;
    }

    ctx = ngx_pcalloc(r->pool, sizeof(ngx_http_pacer_ctx_t));
    cln = ngx_pool_cleanup_add(r->pool, 0);

    if (ctx == NULL || cln == NULL || ngx_http_discard_request_body(r) != NGX_OK)
    {
        return NGX_HTTP_INTERNAL_SERVER_ERROR;
    }

    cln->handler = ngx_http_pacer_cleanup;
    cln->data = ctx;
    ngx_http_set_ctx(r, ctx, ngx_http_pacer_module);

    r->headers_out.status = NGX_HTTP_OK;

    rc = ngx_http_send_header(r);
    if (rc == NGX_ERROR || rc > NGX_OK || r->header_only) {
        return rc;
    }

    ctx->tick.handler = ngx_http_pacer_render;
    ctx->tick.data = r->connection;
    ctx->tick.log = r->connection->log;

    ctx->render = ctx->tick;
    ctx->silence = ctx->tick;
    ctx->silence.handler = ngx_http_pacer_give_up;

    /* the tick waits for no input; the other timer waits for the client */

    ngx_evcore_mark_timer(&ctx->tick, NGX_EVCORE_TIMER_PACING);
    ngx_evcore_mark_timer(&ctx->silence, NGX_EVCORE_TIMER_TIMEOUT);

    ngx_add_timer(&ctx->tick, NGX_HTTP_PACER_PERIOD);
    ngx_add_timer(&ctx->silence, NGX_HTTP_PACER_SILENCE);

    r->main->count++;

    return NGX_DONE;
}


static char *
ngx_http_pacer(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *clcf;

    clcf = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);
    clcf->handler = ngx_http_pacer_handler;

    return NGX_CONF_OK;
}
