
/*
 * Handlers that stall in ways that are hard to watch.
 */


#include "probe.h"

#include <poll.h>


static volatile sig_atomic_t  probe_signals;


/* blocks in open() until the pipe "slow" has a writer, and in read() until it has data */

__attribute__((noinline)) static ssize_t
probe_read_slow(void)
{
    u_char    path[NGX_MAX_PATH], byte;
    ssize_t   n;
    ngx_fd_t  fd;

    /* most of "path" keeps the return addresses that earlier handlers left */

    ngx_sprintf(path, "%Vslow%Z", &ngx_cycle->prefix);

    fd = ngx_open_file(path, NGX_FILE_RDONLY, NGX_FILE_OPEN, 0);
    n = ngx_read_fd(fd, &byte, 1);
    ngx_close_file(fd);

    return n;
}


static ngx_int_t
probe_read(ngx_http_request_t *r)
{
    return probe_reply(r, "%z", probe_read_slow());
}


/* computes between calls that any signal would cut short, and counts the harm */

static ngx_int_t
probe_calls(ngx_http_request_t *r)
{
    uint64_t         end;
    ngx_fd_t         fd;
    ngx_uint_t       harmed;
    struct timespec  pause = { 0, 20000 };

    static u_char  zeros[1024 * 1024];

    harmed = 0;
    fd = ngx_open_file("/dev/zero", NGX_FILE_RDONLY, NGX_FILE_OPEN, 0);

    for (end = probe_usec() + 1000 * probe_arg(r, "ms"); probe_usec() < end; ) {
        harmed += ngx_read_fd(fd, zeros, sizeof(zeros)) != sizeof(zeros);
        harmed += nanosleep(&pause, NULL) != 0;
        harmed += ppoll(NULL, 0, &pause, NULL) != 0;

        ngx_set_errno(EDOM);
        probe_spin(300);
        harmed += ngx_errno != EDOM;
    }

    ngx_close_file(fd);

    return probe_reply(r, "%ui", harmed);
}


static void
probe_signal_handler(int signo)
{
    probe_signals++;
}


/* takes every signal that a profiler might use, and counts those that come */

static ngx_int_t
probe_take_signals(ngx_http_request_t *r)
{
    int  signo;

    for (signo = SIGRTMIN; signo <= SIGRTMAX; signo++) {
        signal(signo, probe_signal_handler);
    }

    signal(SIGPROF, probe_signal_handler);
    signal(SIGVTALRM, probe_signal_handler);

    probe_spin(1000 * probe_arg(r, "ms"));
    raise(SIGPROF);

    return probe_reply(r, "%d", (int) probe_signals);
}


/* leaves its event, and all that it points at, unmapped or full of rubbish */

static void
probe_wreck_handler(ngx_event_t *ev)
{
    void       **word;
    ngx_uint_t   i, n;

    word = (void **) ev;
    n = ngx_pagesize / sizeof(void *);

    if (ev->index) {
        munmap(ev, ngx_pagesize);

    } else {
        for (i = 0; i < n; i++) {
            word[i] = &word[ngx_random() % (2 * n)];
        }
    }

    probe_spin(500000);

    ngx_log_error(NGX_LOG_NOTICE, ngx_cycle->log, 0, "probe: wrecked");
}


static ngx_int_t
probe_wreck(ngx_http_request_t *r)
{
    u_char       *page;
    ngx_event_t  *ev;

    page = mmap(NULL, 2 * ngx_pagesize, PROT_READ|PROT_WRITE,
                MAP_ANON|MAP_PRIVATE, -1, 0);
    mprotect(page + ngx_pagesize, ngx_pagesize, PROT_NONE);

    ev = probe_event(page, probe_wreck_handler);
    ev->index = probe_arg(r, "unmap");
    ngx_add_timer(ev, 1);

    return probe_reply(r, "armed");
}


static ngx_int_t
probe_chroot(ngx_http_request_t *r)
{
    u_char  path[NGX_MAX_PATH];

    ngx_sprintf(path, "%V%Z", &ngx_cycle->prefix);

    return probe_reply(r, "%d", chroot((char *) path));
}


probe_action_t  probe_stall_actions[] = {
    { "read", probe_read },
    { "calls", probe_calls },
    { "take_signals", probe_take_signals },
    { "wreck", probe_wreck },
    { "chroot", probe_chroot },
    { NULL, NULL }
};
