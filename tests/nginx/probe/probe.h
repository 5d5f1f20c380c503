
/*
 * A module through which tests and benchmarks make things happen in a worker.
 * It builds against stock and against patched headers.
 *
 * Any request can carry spin=USEC, block=MSEC and reply_spin=USEC.  In a
 * location with "probe", the last part of the path names an action.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>


typedef struct {
    const char   *name;
    ngx_int_t   (*handler)(ngx_http_request_t *r);
} probe_action_t;


extern probe_action_t  probe_timer_actions[];
extern probe_action_t  probe_mistake_actions[];


ngx_int_t probe_arg(ngx_http_request_t *r, const char *name);
ngx_int_t probe_reply(ngx_http_request_t *r, const char *fmt, ...);
uint64_t probe_usec(void);
void probe_spin(ngx_int_t usec);
ngx_event_t *probe_event(void *memory, ngx_event_handler_pt handler);
void probe_arm_early(void);
