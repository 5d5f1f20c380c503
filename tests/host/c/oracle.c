
/*
 * nginx's own timers, posted queues, loop and epoll dispatch, under other names.
 */


#define ngx_event_timer_init           stock_timer_init
#define ngx_event_find_timer           stock_find_timer
#define ngx_event_expire_timers        stock_expire_timers
#define ngx_event_no_timers_left       stock_no_timers_left
#define ngx_event_process_posted       stock_process_posted
#define ngx_event_move_posted_next     stock_move_posted_next
#define ngx_process_events_and_timers  stock_process_events_and_timers
#define ngx_epoll_process_events       stock_epoll_process_events

#include <ngx_rbtree.c>
#include <ngx_event_timer.c>
#include <ngx_event_posted.c>


int sim_epoll_wait(struct epoll_event *list, int size, int timeout);

#define epoll_wait(ep, list, size, timeout)  sim_epoll_wait(list, size, timeout)

ngx_uint_t                 ngx_timer_resolution;
ngx_uint_t                 nevents;
static struct epoll_event  event_list[4096];


void
#include <ngx_process_events_and_timers.inc>


ngx_int_t
#include <ngx_epoll_process_events.inc>


void
stock_add_timer(ngx_event_t *ev, ngx_msec_t timer)
{
    ngx_add_timer(ev, timer);
}


void
stock_del_timer(ngx_event_t *ev)
{
    ngx_del_timer(ev);
}


void
stock_post_event(ngx_event_t *ev, ngx_queue_t *queue)
{
    ngx_post_event(ev, queue);
}


void
stock_delete_posted_event(ngx_event_t *ev)
{
    ngx_delete_posted_event(ev);
}
