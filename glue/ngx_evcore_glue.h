
/*
 * What the files of the glue share.  Both forms compile the same files;
 * NGX_EVCORE is defined only in a patched nginx.
 */


#ifndef _NGX_EVCORE_GLUE_H_INCLUDED_
#define _NGX_EVCORE_GLUE_H_INCLUDED_


#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_event.h>
#include <ngx_evcore.h>


typedef struct {
    /* whether the configuration names $evcore_loop_lag */
    ngx_uint_t  uses_lag;
} ngx_evcore_conf_t;


/*
 * Ends a loop that reads while the event is ready, as TLS does when it has
 * read enough for one iteration.  Only the next iteration's queue marks the
 * event ready again, so it must leave any other that it is in.
 */

static ngx_inline void
ngx_evcore_read_later(ngx_event_t *rev)
{
    if (rev->posted) {
        ngx_delete_posted_event(rev);
    }

    rev->ready = 0;
    ngx_post_event(rev, &ngx_posted_next_events);
}


/* ngx_evcore_module.c */

char *ngx_evcore_set_choice(ngx_conf_t *cf, ngx_command_t *cmd, void *conf);
ngx_uint_t ngx_evcore_epoll_events(ngx_cycle_t *cycle);
ngx_int_t ngx_evcore_take_over_loop(ngx_cycle_t *cycle);

/* ngx_event_evcore_module.c */

ngx_uint_t ngx_evcore_balanced_workers(ngx_cycle_t *cycle);

/* ngx_evcore_workers.c */

ngx_int_t ngx_evcore_keep_neighbours_sockets(ngx_cycle_t *cycle);
void ngx_evcore_watch_neighbours_sockets(ngx_cycle_t *cycle);
void ngx_evcore_watch_listener(ngx_connection_t *c, ngx_uint_t on);
ngx_int_t ngx_evcore_wake_worker(ngx_int_t process_slot, int pid);

/* ngx_evcore_checks.c */

ngx_int_t ngx_evcore_check_binary(ngx_cycle_t *cycle);


extern ngx_module_t  ngx_evcore_module;


#endif /* _NGX_EVCORE_GLUE_H_INCLUDED_ */
