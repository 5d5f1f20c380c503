
/*
 * A module through which tests and benchmarks make things happen in a worker.
 * It builds against stock and against patched headers.
 *
 * Any request can carry spin=USEC, nap=USEC, block=MSEC and stop=1, and for
 * the time of its reply reply_spin=USEC and reply_nap=USEC.  A nap holds the
 * worker as a spin does, but leaves the CPU to other tests.  In a location
 * with "probe", the last part of the path names an action.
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
extern probe_action_t  probe_worker_actions[];
extern probe_action_t  probe_stall_actions[];

extern ngx_uint_t      probe_naps;


ngx_int_t probe_arg(ngx_http_request_t *r, const char *name);
ngx_int_t probe_reply(ngx_http_request_t *r, const char *fmt, ...);
uint64_t probe_usec(void);
void probe_spin(ngx_int_t usec);
void probe_nap(ngx_int_t usec);
ngx_event_t *probe_event(void *memory, ngx_event_handler_pt handler);
void probe_arm_early(void);
void probe_arm_at_start(void);
void probe_arm_counted(ngx_uint_t n, ngx_msec_t delay);
