
/*
 * libevent: without locks, inside a callback so that its clock is cached, and
 * with a common timeout for each of the fixed delays.
 */


#include <event2/event.h>
#include <event2/event_struct.h>


typedef struct event  store_timer_t;


static struct event_base     *base;
static const uint32_t         fixed[] = { 60000, 75000 };
static const struct timeval  *common[2];


static void
store_callback(evutil_socket_t fd, short events, void *measure)
{
    ((void (*)(void)) measure)();
}


static void
store_run(void (*measure)(void))
{
    size_t                i;
    struct event_config  *config = event_config_new();

    event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK);
    base = event_base_new_with_config(config);

    for (i = 0; i < 2; i++) {
        common[i] = event_base_init_common_timeout(base,
                                    &(struct timeval) { fixed[i] / 1000, 0 });
    }

    event_base_once(base, -1, EV_TIMEOUT, store_callback, measure, NULL);
    event_base_dispatch(base);
}


static store_timer_t *
store_timers(size_t count, const char *owner)
{
    size_t         i;
    struct event  *timers = malloc(count * sizeof(struct event));

    for (i = 0; i < count; i++) {
        evtimer_assign(&timers[i], base, store_callback, NULL);
    }

    return timers;
}


static ngx_inline void
store_arm(struct event *timer, uint32_t delay)
{
    /* without a branch, as a caller knows which of its timeouts it wants */

    size_t  i = delay > fixed[0];

    evtimer_add(timer, delay == fixed[i]
                ? common[i]
                : &((struct timeval) { delay / 1000, delay % 1000 * 1000 }));
}


#define store_tick()  event_base_update_cache_time(base)
#define store_rearm   store_arm
#define store_cancel  event_del
