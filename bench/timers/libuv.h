
/*
 * libuv.  Starting an active timer updates it.
 */


#include <uv.h>


typedef uv_timer_t  store_timer_t;


static uv_loop_t  loop;


static void
store_handler(uv_timer_t *timer)
{
}


static store_timer_t *
store_timers(size_t count, const char *owner)
{
    size_t       i;
    uv_timer_t  *timers = malloc(count * sizeof(uv_timer_t));

    for (i = 0; i < count; i++) {
        uv_timer_init(&loop, &timers[i]);
    }

    return timers;
}


#define store_run(measure)       (uv_loop_init(&loop), measure())
#define store_tick()             uv_update_time(&loop)
#define store_arm(timer, delay)  uv_timer_start(timer, store_handler, delay, 0)
#define store_rearm              store_arm
#define store_cancel             uv_timer_stop
