
/*
 * What balancing needs from nginx: its listeners, and its channels between
 * workers.
 */


#include "ngx_evcore_glue.h"

#include <ngx_channel.h>


static ngx_uint_t ngx_evcore_is_neighbours(ngx_cycle_t *cycle,
    ngx_listening_t *ls);


/* by a listener's place in the cycle */
static ngx_socket_t  *ngx_evcore_kept_sockets;


/*
 * Under "reuseport" a worker also watches the sockets of the one before it.
 * OpenResty closes other workers' sockets as it starts the event loop, so
 * this copies them first.
 */

ngx_int_t
ngx_evcore_keep_neighbours_sockets(ngx_cycle_t *cycle)
{
    ngx_uint_t        i;
    ngx_listening_t  *ls;

    ngx_evcore_kept_sockets = ngx_palloc(cycle->pool, cycle->listening.nelts
                                                      * sizeof(ngx_socket_t));
    if (ngx_evcore_kept_sockets == NULL) {
        return NGX_ERROR;
    }

    ls = cycle->listening.elts;

    for (i = 0; i < cycle->listening.nelts; i++) {
        ngx_evcore_kept_sockets[i] = ngx_evcore_is_neighbours(cycle, &ls[i])
                                     ? fcntl(ls[i].fd, F_DUPFD_CLOEXEC, 0) : -1;
    }

    return NGX_OK;
}


/*
 * Gives each a connection as nginx gives its own, and so has nginx close it
 * at shutdown.  The library adds it to the poll.
 */

void
ngx_evcore_watch_neighbours_sockets(ngx_cycle_t *cycle)
{
    ngx_uint_t         i;
    ngx_listening_t   *ls;
    ngx_connection_t  *c;

    ls = cycle->listening.elts;

    for (i = 0; i < cycle->listening.nelts; i++) {

        if (ngx_evcore_kept_sockets[i] == (ngx_socket_t) -1) {
            continue;
        }

        if (ls[i].fd == (ngx_socket_t) -1) {
            ls[i].fd = ngx_evcore_kept_sockets[i];

        } else {
            (void) ngx_close_socket(ngx_evcore_kept_sockets[i]);
        }

        /* clients need the connections more */

        if (cycle->free_connection_n <= cycle->connection_n / 2) {
            continue;
        }

        c = ngx_get_connection(ls[i].fd, cycle->log);
        if (c == NULL) {
            continue;
        }

        c->type = ls[i].type;
        c->log = &ls[i].log;
        c->listening = &ls[i];
        ls[i].connection = c;

        c->read->log = c->log;
        c->read->accept = 1;
        c->read->handler = ngx_event_accept;

#if (NGX_HAVE_DEFERRED_ACCEPT)
        c->read->deferred_accept = ls[i].deferred_accept;
#endif
    }
}


static ngx_uint_t
ngx_evcore_is_neighbours(ngx_cycle_t *cycle, ngx_listening_t *ls)
{
    ngx_uint_t  workers;

    workers = ngx_evcore_balanced_workers(cycle);

    return workers && ngx_process == NGX_PROCESS_WORKER
           && ls->reuseport && ls->type == SOCK_STREAM
           && (ls->worker + 1) % workers == ngx_worker;
}


void
ngx_evcore_watch_listener(ngx_connection_t *c, ngx_uint_t on)
{
    ngx_uint_t  flags, reuseport;

    if (on == c->read->active) {
        return;
    }

    if (!on) {
        (void) ngx_del_event(c->read, NGX_READ_EVENT, NGX_DISABLE_EVENT);
        return;
    }

    reuseport = c->listening->reuseport;

    /* nginx adds it itself once it has descriptors again, or the mutex */

    if (c->read->timer_set
        || (ngx_use_accept_mutex && !ngx_accept_mutex_held && !reuseport))
    {
        return;
    }

    flags = 0;

#if (NGX_HAVE_EPOLLEXCLUSIVE)
    if ((ngx_event_flags & NGX_USE_EPOLL_EVENT)
        && (reuseport || !ngx_use_accept_mutex))
    {
        flags = NGX_EXCLUSIVE_EVENT;
    }
#endif

    (void) ngx_add_event(c->read, NGX_READ_EVENT, flags);
}


/*
 * A worker ignores a message with no command.  ngx_write_channel() is not
 * used because it logs an alert if the worker has just died.
 */

ngx_int_t
ngx_evcore_wake_worker(ngx_int_t process_slot, int pid)
{
    ngx_channel_t   ch;
    ngx_process_t  *process;

    if (process_slot < 0 || process_slot >= NGX_MAX_PROCESSES) {
        return NGX_ERROR;
    }

    process = &ngx_processes[process_slot];

    if (process->pid != pid) {
        return NGX_ERROR;
    }

    ngx_memzero(&ch, sizeof(ngx_channel_t));

    ch.pid = ngx_pid;
    ch.slot = ngx_process_slot;
    ch.fd = -1;

    return send(process->channel[0], &ch, sizeof(ngx_channel_t),
                MSG_DONTWAIT|MSG_NOSIGNAL) == sizeof(ngx_channel_t)
           ? NGX_OK : NGX_ERROR;
}
