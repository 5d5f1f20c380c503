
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


static __attribute__((noipa)) ngx_msec_t
floor_find(void)
{
    return ngx_current_msec;
}


static __attribute__((noipa)) void
floor_expire(void)
{
}


#define STORE_IS_FLOOR
#define ngx_event_find_timer     floor_find
#define ngx_event_expire_timers  floor_expire

#undef ngx_add_timer
#undef ngx_del_timer
#define ngx_add_timer  floor_arm
#define ngx_del_timer  floor_cancel

#include "nginx.h"
