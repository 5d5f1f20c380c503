
/*
 * Work that needs a clock that the benchmark moves, and so runs on nginx only.
 */


#include <dlfcn.h>

#include "trace.h"


#define MINUTE  60000

/* a small store is put through its work again until it has done this much */
#define ENOUGH  200000


/* as a module, the product keeps its timers where nginx's own do not look */

static ngx_msec_t  (*find_timer)(void) = ngx_event_find_timer;
static void        (*expire_timers)(void) = ngx_event_expire_timers;


/*
 * What the loop does about timers after its handlers.  The clock may move only
 * after this: the store takes time that passes before it for a long handler's,
 * and moves the timers that were just armed.
 */

static ngx_msec_t
end_iteration(void)
{
    expire_timers();

    return find_timer();
}


static void
advance(ngx_msec_t msec)
{
    end_iteration();
    ngx_current_msec += msec;
}


/* nanoseconds for each timer to expire, in a worker that sleeps in between */

static double
expiry(void)
{
    size_t      i, armed;
    double      start, total = 0;
    uint32_t   *order = shuffled();
    ngx_msec_t  wait, end;

    for (armed = 0; armed < ENOUGH; armed += count) {

        for (i = 0; i < count; i++) {
            ngx_add_timer(&timers[order[i]],
                          is(deadlines, "equal") ? MINUTE : 1 + below(MINUTE));
        }

        end = ngx_current_msec + MINUTE;
        start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);

        for ( ;; ) {
            wait = end_iteration();

            if (fired == armed + count) {
                break;
            }

            if (wait > end - ngx_current_msec) {
                return NAN;
            }

            ngx_current_msec += wait;
        }

        total += nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start;
    }

    return total / armed;
}


/*
 * Nanoseconds for a timer's whole life, with about "count" in use: armed for
 * 60 s, and nineteen times in twenty cancelled after 30 s.  A lap is 61 s, and
 * the first fills the store.
 */

static double
lives(void)
{
    size_t        i, step, steps, lap, laps, due;
    double        start = 0;
    u_char       *cancelled;
    uint32_t     *order = shuffled();
    ngx_event_t  *ev;

    cancelled = malloc(count);

    for (i = 0; i < count; i++) {
        cancelled[i] = below(20) != 0;
    }

    laps = (ENOUGH + count - 1) / count;
    steps = ngx_min(count, 61000);

    for (lap = 0; lap <= laps; lap++) {

        if (lap == 1) {
            start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
        }

        for (i = 0, step = 1; step <= steps; step++) {
            for (due = count * step / steps; i < due; i++) {
                ngx_add_timer(&timers[order[i]], MINUTE);

                if (cancelled[i]) {
                    ev = &timers[order[(i + count / 2) % count]];
                    store_cancel(ev);
                }
            }

            advance(61000 * step / steps - 61000 * (step - 1) / steps);
        }
    }

    return (nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start) / (laps * count);
}


/*
 * Nanoseconds for each operation of the trace on the standard input.  It is
 * repeated for two minutes of the clock, so that deferred work comes due.
 */

static double
replay(void)
{
    size_t        done;
    double        start;
    ngx_msec_t    end;
    trace_op_t   *trace, *op, *last;
    struct stat   file;
    ngx_event_t  *ev, *events[3];

    if (fstat(0, &file) == -1 || file.st_size == 0) {
        return NAN;
    }

    trace = mmap(NULL, file.st_size, PROT_READ, MAP_PRIVATE|MAP_POPULATE, 0, 0);
    last = trace + file.st_size / sizeof(trace_op_t);

    events[TRACE_READ] = timers;
    events[TRACE_WRITE] = store_connections_events(ngx_cycle->write_events,
                                                   count);
    events[TRACE_OTHER] = store_timers(TRACE_OTHERS, "other");

    end = ngx_current_msec + 2 * MINUTE;
    start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);

    for (done = 0; ngx_current_msec < end; done += last - trace) {
        for (op = trace; op < last; op++) {

            if (op->elapsed) {
                advance(op->elapsed);
            }

            ev = &events[op->kind][op->index];

            if (op->delay != TRACE_CANCEL) {
                ngx_add_timer(ev, op->delay);

            } else {
                store_cancel(ev);
            }
        }
    }

    return (nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start) / done;
}


/*
 * The longest expire + find, in microseconds of CPU, of a worker that sleeps
 * until its timers are gone.  One that fires over 16 timers is not upkeep.
 */

static double
pause_length(void)
{
    size_t        i, before;
    double        start, longest = 0;
    uint32_t     *order = shuffled();
    ngx_msec_t    wait;
    ngx_event_t  *ev;

    for (i = 0; i < count; i++) {
        ev = &timers[order[i]];

        if (is(deadlines, "spread")) {
            ngx_add_timer(ev, pow(72.0 * HOUR, fraction()));

        } else {
            ngx_add_timer(ev, is(deadlines, "equal") ? HOUR : MINUTE);
        }

        if (is(deadlines, "cancelled")) {
            ngx_del_timer(ev);

        } else if (is(deadlines, "postponed")) {
            ngx_add_timer(ev, 2 * MINUTE + below(HOUR));
        }
    }

    /* without a timer left, a worker would never wake to do anything */

    ev = store_timers(1, "other");
    ngx_add_timer(ev, 73 * HOUR);

    for (wait = 0; ev->timer_set; /* void */) {
        before = fired;
        start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);

        ngx_current_msec += wait;
        wait = end_iteration();

        if (fired - before <= 16) {
            longest = fmax(longest,
                           nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start);
        }
    }

    return fired == 1 + (is(deadlines, "cancelled") ? 0 : count)
           ? longest / 1000 : NAN;
}


static void
simulate(double (*function)(void))
{
    void  *find = dlsym(RTLD_DEFAULT, "ngx_evcore_find_timer");

    if (find) {
        find_timer = find;
        expire_timers = dlsym(RTLD_DEFAULT, "ngx_evcore_expire_timers");
    }

    /* the store counts a delay from the true clock if that is the later */

    advance(HOUR);
    end_iteration();

#ifndef STORE_IS_FLOOR

    /* these must be the functions that see the store's timers */

    ngx_add_timer(&timers[0], 1);
    advance(1);
    end_iteration();

    if (fired-- != 1) {
        finish(NAN);
    }

#endif

    finish(function());
}
