
/*
 * tokio-util's DelayQueue, from bench/delay-queue.  A timer is its key.
 */


typedef uint64_t  store_timer_t;


void store_run(void (*measure)(void));
store_timer_t *store_timers(size_t count, const char *owner);
void store_tick(void);
void store_arm(store_timer_t *timer, uint32_t delay);
void store_rearm(store_timer_t *timer, uint32_t delay);
void store_cancel(store_timer_t *timer);
