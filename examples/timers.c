
/*
 * The timers in a plain C program, with no nginx binary.  It needs the headers
 * of the nginx tree that the library was built for, and one file from it:
 *
 *     cc timers.c $N/src/core/ngx_rbtree.c $(pkg-config --cflags --libs ngx-evcore) \
 *         -I$N/objs -I$N/src/core -I$N/src/event -I$N/src/event/quic -I$N/src/os/unix
 */


#include <ngx_evcore_host.h>


volatile ngx_msec_t  ngx_current_msec;
ngx_rbtree_t         ngx_event_timer_rbtree;


static void
write_log(ngx_uint_t level, ngx_log_t *log, int err, const uint8_t *text,
    size_t len)
{
    fprintf(stderr, "%.*s\n", (int) len, text);
}


static void
say(ngx_event_t *ev)
{
    printf("%s at %lu ms\n", (char *) ev->data, ngx_current_msec);
}


int
main(void)
{
    ngx_msec_t                wait;
    ngx_event_t               soon = { .handler = say, .data = "soon" };
    ngx_event_t               later = { .handler = say, .data = "later" };
    ngx_event_t               never = { .handler = say, .data = "never" };
    ngx_evcore_description_t  d;

    ngx_evcore_describe_host(&d);
    d.host.log = write_log;

    if (ngx_evcore_attach(&d.host) != NGX_OK
        || ngx_event_timer_init(NULL) != NGX_OK)
    {
        return 1;
    }

    ngx_event_add_timer(&later, 3600000);
    ngx_event_add_timer(&soon, 20);
    ngx_event_add_timer(&never, 50);
    ngx_event_del_timer(&never);

    /* the clock is the program's own, so it need not really sleep */

    while ((wait = ngx_event_find_timer()) != NGX_TIMER_INFINITE) {
        ngx_current_msec += wait;
        ngx_event_expire_timers();
    }

    return 0;
}
