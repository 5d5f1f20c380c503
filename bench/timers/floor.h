
/*
 * No store at all: a call that touches the event's flag and key, and no more.
 */


static __attribute__((noipa)) void
floor_arm(ngx_event_t *ev, ngx_msec_t delay)
{
    ev->timer.key = ngx_current_msec + delay;
    ev->timer_set = 1;
}


static __attribute__((noipa)) void
floor_cancel(ngx_event_t *ev)
{
    ev->timer_set = 0;
}


#undef ngx_add_timer
#undef ngx_del_timer
#define ngx_add_timer  floor_arm
#define ngx_del_timer  floor_cancel

#include "nginx.h"
