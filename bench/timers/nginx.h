
/*
 * Whatever ngx_add_timer() is in the headers and the nginx at hand.
 */


#define STORE_IS_NGINX


typedef ngx_event_t  store_timer_t;


static size_t  fired;


static void
store_handler(ngx_event_t *ev)
{
    fired++;
}


/* work that ends in "/connection" uses the connections' own read events */

static store_timer_t *
store_timers(size_t count, const char *work)
{
    size_t        i;
    ngx_event_t  *events;

    events = strstr(work, "/connection") ? ngx_cycle->read_events
                                         : malloc(count * sizeof(ngx_event_t));

    for (i = 0; i < count; i++) {
        events[i] = (ngx_event_t) { .handler = store_handler,
                                    .log = ngx_cycle->log };
    }

    return events;
}


static void
store_tick(void)
{
    ngx_time_update();
    ngx_event_expire_timers();
}


#define store_run(measure)  measure()
#define store_arm           ngx_add_timer
#define store_rearm         ngx_add_timer
#define store_cancel(ev)    if ((ev)->timer_set) ngx_del_timer(ev)
