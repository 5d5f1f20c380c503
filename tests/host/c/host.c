
/*
 * nginx's variables, and the table that hands them to the library.  The
 * functions that begin with sim_, the clock and the mutex are in Rust.
 */


#include <ngx_evcore_host.h>


volatile ngx_msec_t  ngx_current_msec;
sig_atomic_t         ngx_event_timer_alarm;
sig_atomic_t         ngx_quit;
ngx_uint_t           ngx_exiting;
ngx_event_actions_t  ngx_event_actions;
ngx_shmtx_t          ngx_accept_mutex;
ngx_uint_t           ngx_use_accept_mutex;
ngx_uint_t           ngx_accept_mutex_held;
ngx_msec_t           ngx_accept_mutex_delay;
ngx_int_t            ngx_accept_disabled;

ngx_queue_t          sim_delayed_events;
ngx_uint_t           sim_always_posts;
ngx_uint_t           sim_event_flags;
sig_atomic_t         sim_quit_signalled;

int sim_clock_gettime(int clock, struct timespec *time);
int sim_epoll_wait(struct epoll_event *list, int size, int timeout);
void sim_unlock(void);
void sim_log(ngx_uint_t level, ngx_log_t *log, int err, const uint8_t *text,
    size_t len);
ngx_int_t stock_epoll_process_events(ngx_cycle_t *cycle, ngx_msec_t timer,
    ngx_uint_t flags);


/* with sim_always_posts, this behaves as the poll and select methods do */

static ngx_int_t
sim_process_events(ngx_cycle_t *cycle, ngx_msec_t timer, ngx_uint_t flags)
{
    if (sim_always_posts) {
        flags |= NGX_POST_EVENTS;
    }

    return stock_epoll_process_events(cycle, timer, flags);
}


static ngx_uint_t
sim_is_plain_epoll(void)
{
    return !sim_always_posts;
}


/* a simulated worker is alone, so it shares no listener */

static void
sim_watch_listener(ngx_connection_t *c, ngx_uint_t on)
{
    abort();
}


static ngx_int_t
sim_wake_worker(ngx_int_t process_slot, int pid)
{
    abort();
}


static const ngx_evcore_loop_t  sim_loop = {
    .clock_gettime = sim_clock_gettime,
    .time_update = ngx_time_update,
    .event_timer_alarm = &ngx_event_timer_alarm,
    .quit = &ngx_quit,
    .quit_signalled = &sim_quit_signalled,
    .exiting = &ngx_exiting,
    .posted_events = &ngx_posted_events,
    .posted_accept_events = &ngx_posted_accept_events,
    .posted_next_events = &ngx_posted_next_events,
    .posted_delayed_events = &sim_delayed_events,
    .use_accept_mutex = &ngx_use_accept_mutex,
    .accept_mutex_held = &ngx_accept_mutex_held,
    .accept_mutex_delay = &ngx_accept_mutex_delay,
    .accept_disabled = &ngx_accept_disabled,
    .trylock_accept_mutex = ngx_trylock_accept_mutex,
    .unlock_accept_mutex = sim_unlock,
    .event_flags = &sim_event_flags,
    .process_events = sim_process_events,
    .is_plain_epoll = sim_is_plain_epoll,
    .epoll_wait = sim_epoll_wait,
    .watch_listener = sim_watch_listener,
    .wake_worker = sim_wake_worker
};


ngx_evcore_host_t *
sim_host(void)
{
    static ngx_evcore_description_t  d;

    ngx_evcore_describe_host(&d);

    d.host.log = sim_log;
    d.host.event_loop = &sim_loop;

    ngx_event_actions.process_events = sim_process_events;

    return &d.host;
}


void
sim_load_as_module(void)
{
    ngx_process_events = ngx_evcore_process_events;
}


void
ngx_shmtx_unlock(ngx_shmtx_t *mtx)
{
    sim_unlock();
}


void
ngx_log_error_core(ngx_uint_t level, ngx_log_t *log, ngx_err_t err,
    const char *fmt, ...)
{
}
