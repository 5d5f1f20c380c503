
/*
 * Times one timer store.  Every store is measured as an nginx module, so that
 * nginx's are reached exactly as modules reach them: STORE names its header.
 *
 *     BENCH="WORK OWNER DEADLINES COUNT SEED" nginx ...
 *
 * prints one figure, and exits.  OWNER is "connection" for the connections' own
 * read events, or "other".  measure() lists the kinds of WORK.  A store's header
 * defines store_timer_t and the store_ functions used below.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>

#include "deadlines.h"
#include STORE


/* the operations in one iteration of the store's loop */
#define BATCH  4096

/* the first third warms the caches and the branch predictor */
#define OPERATIONS  (120 * BATCH)
#define WARM_UP     (OPERATIONS / 3)


typedef struct {
    uint32_t  timer;
    uint32_t  delay;
} op_t;


static char            work[32];
static char            owner[32];
static char            deadlines[32];
static size_t          count;
static store_timer_t  *timers;

static op_t           *ops;
static size_t          done;


static void
finish(double figure)
{
    printf("%f\n", figure);
    exit(0);
}


static double
nanoseconds(clockid_t clock)
{
    struct timespec  ts;

    clock_gettime(clock, &ts);

    return ts.tv_sec * 1e9 + ts.tv_nsec;
}


static uint32_t *
shuffled(void)
{
    size_t     i, j;
    uint32_t  *order = malloc(count * sizeof(uint32_t));

    for (i = 0; i < count; i++) {
        j = below(i + 1);
        order[i] = i;
        order[i] = order[j];
        order[j] = i;
    }

    return order;
}


/* the next "n" operations; after the last, prints the nanoseconds for each */

static ngx_inline op_t *
take(size_t n)
{
    static double  start;

    if (done == WARM_UP) {
        start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    }

    if (done == OPERATIONS) {
        finish((nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start)
               / (OPERATIONS - WARM_UP));
    }

    done += n;

    return &ops[done - n];
}


static void
cancel_and_arm(void)
{
    op_t  *op, *end;

    for (op = take(BATCH), end = op + BATCH; op < end; op++) {
        store_cancel(&timers[op->timer]);
        store_arm(&timers[op->timer], op->delay);
    }
}


static void
rearm(void)
{
    op_t  *op, *end;

    for (op = take(BATCH), end = op + BATCH; op < end; op++) {
        store_rearm(&timers[op->timer], op->delay);
    }
}


#ifdef STORE_IS_NGINX

#include "nginx_work.h"


/* re-arms that nginx's 300 ms rule would skip */

static void
nudge(void)
{
    op_t         *op, *end;
    ngx_event_t  *ev;

    for (op = take(BATCH), end = op + BATCH; op < end; op++) {
        ev = &timers[op->timer];
        ngx_add_timer(ev, ev->timer.key - ngx_current_msec + 10);
    }
}


/* a handler for each operation: this includes what the loop does around one */

static ngx_inline op_t *
take_one(void)
{
    op_t  *op = take(1);

    if (done % BATCH) {
        ngx_post_event(&turn, &ngx_posted_events);
    }

    return op;
}


static void
single(void)
{
    op_t  *op = take_one();

    store_cancel(&timers[op->timer]);
    store_arm(&timers[op->timer], op->delay);
}


static void
nothing(void)
{
    take_one();
}

#else

static void
store_repeat(void (*function)(void))
{
    for ( ;; ) {
        store_tick();
        function();
    }
}

#endif


/* arms every timer, and repeats the function on random ones */

static void
churn(void (*function)(void))
{
    size_t     i;
    uint32_t  *last, *order;

    ops = malloc(OPERATIONS * sizeof(op_t));
    last = calloc(count, sizeof(uint32_t));
    order = shuffled();

    for (i = 0; i < OPERATIONS; i++) {
        ops[i].timer = below(count);
        ops[i].delay = next_delay(deadlines, last[ops[i].timer]);
        last[ops[i].timer] = ops[i].delay;
    }

    for (i = 0; i < count; i++) {
        store_arm(&timers[order[i]], aged_delay(deadlines));
    }

    store_repeat(function);
}


static void
measure(void)
{
    size_t  i;

    static const struct {
        const char  *name;
        void       (*repeated)(void);
        double     (*simulated)(void);
    } works[] = {
        { "cancel+arm", cancel_and_arm, NULL },
        { "re-arm", rearm, NULL },
#ifdef STORE_IS_NGINX
        { "nudge", nudge, NULL },
        { "single", single, NULL },
        { "nothing", nothing, NULL },
        { "life", NULL, lives },
        { "expiry", NULL, expiry },
        { "replay", NULL, replay },
        { "pause", NULL, pause_length },
#endif
    };

    for (i = 0; !is(work, works[i].name); i++) {
        if (i + 1 == sizeof(works) / sizeof(works[0])) {
            abort();
        }
    }

    timers = store_timers(count, owner);

#ifdef STORE_IS_NGINX
    if (works[i].simulated) {
        simulate(works[i].simulated);
    }
#endif

    churn(works[i].repeated);
}


static ngx_int_t
bench_init_process(ngx_cycle_t *cycle)
{
    if (sscanf(getenv("BENCH"), "%31s %31s %31s %zu %lu", work, owner,
               deadlines, &count, &random_state)
        != 5)
    {
        return NGX_ERROR;
    }

    store_run(measure);

    return NGX_OK;
}


static ngx_core_module_t  bench_ctx = { ngx_string("bench"), NULL, NULL };


ngx_module_t  ngx_bench_module = {
    NGX_MODULE_V1,
    .ctx = &bench_ctx,
    .type = NGX_CORE_MODULE,
    .init_process = bench_init_process
};


ngx_module_t  *ngx_modules[] = { &ngx_bench_module, NULL };
char          *ngx_module_names[] = { "ngx_bench_module", NULL };
