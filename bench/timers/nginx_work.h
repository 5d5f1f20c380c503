
/*
 * Work that needs a clock that the benchmark moves, and so runs on nginx only.
 */


static void
advance(ngx_msec_t msec)
{
    ngx_current_msec += msec;
    ngx_event_expire_timers();
}


/* nanoseconds for each timer to expire, a millisecond at a time over 60 s */

static double
expiry(void)
{
    size_t     i;
    double     start;
    uint32_t  *order = shuffled();

    for (i = 0; i < count; i++) {
        ngx_add_timer(&timers[order[i]],
                      strcmp(deadlines, "equal") ? 1 + below(60000) : 60000);
    }

    start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);

#ifdef STORE_IS_FLOOR
    for (i = 0; i < count; i++) {
        floor_cancel(&timers[order[i]]);
        timers[order[i]].handler(&timers[order[i]]);
    }
#else
    for (i = 0; i < 60000; i++) {
        advance(1);
    }
#endif

    return fired == count
           ? (nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start) / count : NAN;
}


/*
 * Nanoseconds for a timer's whole life, with about "count" alive at once:
 * armed for 60 s, and either cancelled after 30 s or left to expire.
 */

static double
lives(ngx_uint_t percent_cancelled)
{
    size_t        i, n, lap, due;
    double        start = 0;
    u_char       *cancelled;
    uint32_t     *order = shuffled();
    ngx_event_t  *ev;

    cancelled = malloc(count);

    for (i = 0; i < count; i++) {
        cancelled[i] = below(100) < percent_cancelled;
    }

    for (lap = 0; lap < 3; lap++) {

        if (lap == 1) {
            start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
        }

        for (i = 0, n = 1; n <= 61000; n++) {
            for (due = count * n / 61000; i < due; i++) {
                ngx_add_timer(&timers[order[i]], 60000);
                ev = &timers[order[(i + count / 2) % count]];

                if (cancelled[i] && ev->timer_set) {
                    ngx_del_timer(ev);
                }
            }

            advance(1);
        }
    }

    return (nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start) / (2 * count);
}


static double
finding(void)
{
    size_t  i, n = 5000000;
    double  start;

    for (i = 0; i < count; i++) {
        ngx_add_timer(&timers[i], strcmp(deadlines, "hours") ? 1 + below(60000)
                                                             : HOUR + below(HOUR));
    }

    start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);

    for (i = 0; i < n; i++) {
        ngx_event_find_timer();
    }

    return (nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start) / n;
}


/*
 * The longest find + expire, in microseconds of CPU, of a worker that sleeps
 * until its timers are gone.  One that fires over 16 timers is not upkeep.
 */

static double
pause_length(void)
{
    size_t      i, before;
    double      start, longest = 0;
    uint32_t   *order = shuffled();
    ngx_msec_t  wait;

    for (i = 0; i < count; i++) {
        ngx_add_timer(&timers[order[i]],
                      strcmp(deadlines, "equal") ? pow(72.0 * HOUR, fraction())
                                                 : HOUR);
    }

    while (fired < count) {
        before = fired;
        start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);

        wait = ngx_event_find_timer();
        advance(wait);

        if (fired - before <= 16) {
            longest = fmax(longest,
                           nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start);
        }
    }

    return longest / 1000;
}


static double
nginx_work(void)
{
    if (strcmp(work, "expiry") == 0) {
        return expiry();
    }

    if (strcmp(work, "life") == 0) {
        return lives(strcmp(deadlines, "mostly-cancelled") ? 5 : 95);
    }

    return strcmp(work, "find") ? pause_length() : finding();
}
