
/*
 * libev.  Its manual recommends ev_timer_again() for a timeout that is re-armed.
 */


#include <ev.h>


typedef ev_timer  store_timer_t;


static struct ev_loop  *loop;


static void
store_handler(struct ev_loop *loop, ev_timer *timer, int events)
{
}


static store_timer_t *
store_timers(size_t count, const char *owner)
{
    size_t     i;
    ev_timer  *timers = malloc(count * sizeof(ev_timer));

    for (i = 0; i < count; i++) {
        ev_init(&timers[i], store_handler);
    }

    return timers;
}


static ngx_inline void
store_arm(ev_timer *timer, uint32_t delay)
{
    timer->repeat = delay * 1e-3;
    ev_timer_again(loop, timer);
}


#define store_run(measure)   (loop = ev_loop_new(0), measure())
#define store_tick()         ev_now_update(loop)
#define store_rearm          store_arm
#define store_cancel(timer)  ev_timer_stop(loop, timer)
