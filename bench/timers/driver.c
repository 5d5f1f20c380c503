
/*
 * Times one timer store.  Every store is measured as an nginx module, so that
 * nginx's are reached exactly as modules reach them: STORE names its header.
 *
 *     BENCH="WORK DEADLINES COUNT SEED" nginx ...
 *
 * prints one figure from init_process, and exits.  A store's header defines
 * store_timer_t and the store_ functions used below.
 */


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>

#include "deadlines.h"
#include STORE


/* the operations between two updates of the store's clock */
#define BATCH  4096


typedef struct {
    uint32_t  timer;
    uint32_t  delay;
} op_t;


static char            work[32];
static char            deadlines[32];
static size_t          count;
static store_timer_t  *timers;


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


/* cancel + arm, or re-arm, of a random armed timer: nanoseconds for each */

static double
churn(ngx_uint_t cancel)
{
    op_t      *ops, *op, *end;
    size_t     i, n;
    double     start = 0;
    uint32_t  *last, *order;

    n = 168 * BATCH;
    ops = malloc(n * sizeof(op_t));
    last = calloc(count, sizeof(uint32_t));
    order = shuffled();

    for (i = 0; i < n; i++) {
        ops[i].timer = below(count);
        ops[i].delay = next_delay(deadlines, last[ops[i].timer]);
        last[ops[i].timer] = ops[i].delay;
    }

    store_tick();

    for (i = 0; i < count; i++) {
        store_arm(&timers[order[i]], aged_delay(deadlines));
    }

    /* the first third warms the caches and the branch predictor */

    for (op = ops; op < ops + n; /* void */) {

        if (op == ops + n / 3) {
            start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
        }

        store_tick();
        end = op + BATCH;

        if (cancel) {
            for ( /* void */ ; op < end; op++) {
                store_cancel(&timers[op->timer]);
                store_arm(&timers[op->timer], op->delay);
            }

        } else {
            for ( /* void */ ; op < end; op++) {
                store_rearm(&timers[op->timer], op->delay);
            }
        }
    }

    return (nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start) / (n - n / 3);
}


#ifdef STORE_IS_NGINX
#include "nginx_work.h"
#endif


static void
measure(void)
{
    double  figure;

    timers = store_timers(count, work);

    if (strncmp(work, "cancel+arm", 10) == 0) {
        figure = churn(1);

    } else if (strncmp(work, "re-arm", 6) == 0) {
        figure = churn(0);

    } else {
#ifdef STORE_IS_NGINX
        figure = nginx_work();
#else
        abort();
#endif
    }

    printf("%f\n", figure);
    exit(0);
}


static ngx_int_t
bench_init_process(ngx_cycle_t *cycle)
{
    if (sscanf(getenv("BENCH"), "%31s %31s %zu %lu", work, deadlines, &count,
               &random_state)
        != 4)
    {
        return NGX_ERROR;
    }

    store_run(measure);

    return NGX_ERROR;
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
