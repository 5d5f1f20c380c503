
#include "probe.h"


/* tests pose as other modules by changing this */

#ifndef PROBE_MODULE
#define PROBE_MODULE  ngx_http_probe_module
#endif

#define probe_quote(name)   #name
#define probe_string(name)  probe_quote(name)


ngx_uint_t  probe_naps;

static ngx_http_output_header_filter_pt  probe_next_header_filter;


ngx_int_t
probe_arg(ngx_http_request_t *r, const char *name)
{
    ngx_str_t  value;

    if (ngx_http_arg(r, (u_char *) name, ngx_strlen(name), &value) != NGX_OK) {
        return 0;
    }

    return strtol((char *) value.data, NULL, 10);
}


ngx_int_t
probe_reply(ngx_http_request_t *r, const char *fmt, ...)
{
    u_char                    *p;
    va_list                    args;
    ngx_http_complex_value_t   body;

    static u_char  text[1024 * 1024];

    va_start(args, fmt);
    p = ngx_vslprintf(text, text + sizeof(text), fmt, args);
    va_end(args);

    ngx_memzero(&body, sizeof(body));
    body.value.len = p - text;
    body.value.data = text;
    body.value.data = ngx_pstrdup(r->pool, &body.value);

    return ngx_http_send_response(r, NGX_HTTP_OK, NULL, &body);
}


uint64_t
probe_usec(void)
{
    struct timespec  ts;

    clock_gettime(CLOCK_MONOTONIC, &ts);

    return ts.tv_sec * 1000000ULL + ts.tv_nsec / 1000;
}


void
probe_spin(ngx_int_t usec)
{
    uint64_t  end;

    if (usec) {
        for (end = probe_usec() + usec; probe_usec() < end; /* void */) { }
    }
}


void
probe_nap(ngx_int_t usec)
{
    struct timespec  left = { usec / 1000000, usec % 1000000 * 1000 };

    if (usec) {
        probe_naps++;
        while (nanosleep(&left, &left) == -1) { /* void */ }
    }
}


ngx_event_t *
probe_event(void *memory, ngx_event_handler_pt handler)
{
    ngx_event_t  *ev = memory;

    /* debug lines read a descriptor from "data" */
    static ngx_connection_t  dummy = { .fd = -1 };

    ngx_memzero(ev, sizeof(ngx_event_t));
    ev->handler = handler;
    ev->data = &dummy;
    ev->log = ngx_cycle->log;

    return ev;
}


static ngx_int_t
probe_work(ngx_http_request_t *r)
{
    uint64_t   end;
    ngx_int_t  block;

    if (r->args.len == 0) {
        return NGX_DECLINED;
    }

    probe_spin(probe_arg(r, "spin"));
    probe_nap(probe_arg(r, "nap"));

    if (probe_arg(r, "stop")) {
        raise(SIGSTOP);
    }

    block = probe_arg(r, "block");

    if (block) {
        ngx_log_error(NGX_LOG_NOTICE, ngx_cycle->log, 0, "probe: blocking");

        for (end = probe_usec() + 1000 * block; probe_usec() < end; /* void */) {
            usleep(1000);
        }
    }

    return NGX_DECLINED;
}


static ngx_int_t
probe_header_filter(ngx_http_request_t *r)
{
    if (r->args.len) {
        probe_spin(probe_arg(r, "reply_spin"));
        probe_nap(probe_arg(r, "reply_nap"));
    }

    return probe_next_header_filter(r);
}


static ngx_int_t
probe_handler(ngx_http_request_t *r)
{
    u_char          *name;
    size_t           len;
    ngx_uint_t       i;
    probe_action_t  *action;
    probe_action_t  *tables[] = { probe_timer_actions, probe_mistake_actions,
                                  probe_stall_actions,
                                  probe_worker_actions, NULL };

    name = memrchr(r->uri.data, '/', r->uri.len);
    len = r->uri.data + r->uri.len - ++name;

    for (i = 0; tables[i]; i++) {
        for (action = tables[i]; action->name; action++) {
            if (ngx_strlen(action->name) == len
                && ngx_strncmp(action->name, name, len) == 0)
            {
                return action->handler(r);
            }
        }
    }

    return NGX_HTTP_NOT_FOUND;
}


static char *
probe_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    ngx_http_core_loc_conf_t  *clcf;

    clcf = ngx_http_conf_get_module_loc_conf(cf, ngx_http_core_module);
    clcf->handler = probe_handler;

    return NGX_CONF_OK;
}


static ngx_uint_t  probe_early;


static char *
probe_early_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    probe_early = 1;
    probe_arm_early();

    return NGX_CONF_OK;
}


static ngx_int_t
probe_init_module(ngx_cycle_t *cycle)
{
    if (probe_early) {
        probe_arm_early();
    }

    return NGX_OK;
}


static ngx_uint_t  probe_at_start;


static char *
probe_at_start_directive(ngx_conf_t *cf, ngx_command_t *cmd, void *conf)
{
    probe_at_start = 1;

    return NGX_CONF_OK;
}


static ngx_int_t
probe_init_process(ngx_cycle_t *cycle)
{
    if (probe_at_start) {
        probe_arm_at_start();
    }

    return NGX_OK;
}


static ngx_int_t
probe_init(ngx_conf_t *cf)
{
    ngx_http_handler_pt        *h;
    ngx_http_core_main_conf_t  *cmcf;

    cmcf = ngx_http_conf_get_module_main_conf(cf, ngx_http_core_module);

    h = ngx_array_push(&cmcf->phases[NGX_HTTP_POST_READ_PHASE].handlers);
    if (h == NULL) {
        return NGX_ERROR;
    }

    *h = probe_work;

    probe_next_header_filter = ngx_http_top_header_filter;
    ngx_http_top_header_filter = probe_header_filter;

    return NGX_OK;
}


static ngx_command_t  probe_commands[] = {
    { ngx_string("probe"), NGX_HTTP_LOC_CONF|NGX_CONF_NOARGS,
      probe_directive, 0, 0, NULL },
    { ngx_string("probe_early"), NGX_HTTP_MAIN_CONF|NGX_CONF_NOARGS,
      probe_early_directive, 0, 0, NULL },
    { ngx_string("probe_at_start"), NGX_HTTP_MAIN_CONF|NGX_CONF_NOARGS,
      probe_at_start_directive, 0, 0, NULL },
    ngx_null_command
};


static ngx_http_module_t  probe_ctx = { .postconfiguration = probe_init };


ngx_module_t  PROBE_MODULE = {
    NGX_MODULE_V1,
    .ctx = &probe_ctx,
    .commands = probe_commands,
    .type = NGX_HTTP_MODULE,
    .init_module = probe_init_module,
    .init_process = probe_init_process
};


ngx_module_t  *ngx_modules[] = { &PROBE_MODULE, NULL };
char          *ngx_module_names[] = { probe_string(PROBE_MODULE), NULL };
