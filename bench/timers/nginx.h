
/*
 * Whatever ngx_add_timer() is in the headers and the nginx at hand.  All work
 * is done in handlers that nginx's own loop calls.
 */


#define STORE_IS_NGINX

/* the first connections, which nginx may use itself */
#define SPARE_CONNECTIONS  16


typedef ngx_event_t  store_timer_t;


static size_t       fired;
static ngx_event_t  turn;


static void
store_handler(ngx_event_t *ev)
{
    fired++;
}


static ngx_event_t *
store_events(ngx_event_t *events, size_t count, ngx_connection_t *connections)
{
    size_t  i;

    for (i = 0; i < count; i++) {
        events[i] = (ngx_event_t) { .handler = store_handler,
                                    .data = connections ? &connections[i] : NULL,
                                    .log = ngx_cycle->log };
    }

    return events;
}


static ngx_event_t *
store_connections_events(ngx_event_t *table, size_t count)
{
    return store_events(table + SPARE_CONNECTIONS, count,
                        ngx_cycle->connections + SPARE_CONNECTIONS);
}


static store_timer_t *
store_timers(size_t count, const char *owner)
{
    return strcmp(owner, "connection") == 0
           ? store_connections_events(ngx_cycle->read_events, count)
           : store_events(malloc(count * sizeof(ngx_event_t)), count, NULL);
}


/* calls the function in every iteration of the loop, from the next one on */

static void  (*store_repeated)(void);


static void
store_turn_handler(ngx_event_t *ev)
{
    store_repeated();

    if (!ev->posted) {
        ngx_post_event(ev, &ngx_posted_next_events);
    }
}


static void
store_repeat(void (*function)(void))
{
    store_repeated = function;

    turn.handler = store_turn_handler;
    turn.log = ngx_cycle->log;
    ngx_post_event(&turn, &ngx_posted_next_events);
}


#define store_run         store_repeat
#define store_arm         ngx_add_timer
#define store_rearm       ngx_add_timer
#define store_cancel(ev)  if ((ev)->timer_set) ngx_del_timer(ev)
