/*
 * ngx-evcore: nginx's timers and event loop.
 *
 * In a tree configured with --with-evcore, ngx_core.h includes this file.
 * It also compiles alone, as C11 or C++.
 */

#ifndef _NGX_EVCORE_H_INCLUDED_
#define _NGX_EVCORE_H_INCLUDED_

/* Generated from src/exports and src/nginx: run "make header" after changing them. */


#include <stddef.h>
#include <stdint.h>

#ifndef _NGX_CORE_H_INCLUDED_
typedef intptr_t ngx_int_t;
typedef uintptr_t ngx_uint_t;
typedef ngx_uint_t ngx_msec_t;
typedef struct ngx_connection_s ngx_connection_t;
typedef struct ngx_cycle_s ngx_cycle_t;
typedef struct ngx_event_s ngx_event_t;
typedef struct ngx_log_s ngx_log_t;
typedef struct ngx_pool_s ngx_pool_t;
typedef struct ngx_queue_s ngx_queue_t;
typedef struct ngx_rbtree_s ngx_rbtree_t;
typedef struct ngx_rbtree_node_s ngx_rbtree_node_t;
typedef void (*ngx_rbtree_insert_pt)(ngx_rbtree_node_t *root, ngx_rbtree_node_t *node,
                                     ngx_rbtree_node_t *sentinel);
#endif

/* A call through the GOT saves the jump through the PLT. */
#if defined(__GNUC__) && !defined(__clang__)
#define NGX_EVCORE_CALL __attribute__((noplt))
#else
#define NGX_EVCORE_CALL
#endif

struct epoll_event;
struct timespec;

/**
 * The version of this header.
 */
#define NGX_EVCORE_VERSION "0.2.0"


/**
 * Defined wherever this interface is available, and raised when it grows. A module that must
 * also build against stock nginx puts its calls inside `#ifdef NGX_EVCORE_API`.
 */
#define NGX_EVCORE_API 1

/**
 * The default kind. Such a timer is a timeout: it fires after the input that came before its
 * deadline. It becomes a tick once it has re-armed itself three times running, for under a second.
 */
#define NGX_EVCORE_TIMER_UNMARKED 0

/**
 * A tick: a timer that waits for no input. It fires as soon as the running handler returns.
 */
#define NGX_EVCORE_TIMER_PACING 1

/**
 * A timer that guards input, and is never taken for a tick. It runs its full length from its latest arming, and fires only
 * after all input that came before its deadline, datagrams on a listener included. A
 * connection's own read and write events are timeouts already.
 */
#define NGX_EVCORE_TIMER_TIMEOUT 2

/**
 * The status page as JSON.
 */
#define NGX_EVCORE_STATUS_JSON 1

/**
 * The status page in Prometheus's text format.
 */
#define NGX_EVCORE_STATUS_PROMETHEUS 2

/**
 * A rendered status page. Its strings have no terminator.
 */
typedef struct {
    /**
     * Static.
     */
    const uint8_t *content_type;
    size_t content_type_len;
    /**
     * Valid only during the call that receives it.
     */
    const uint8_t *body;
    size_t body_len;
} ngx_evcore_page_t;

/**
 * Where nginx's HTTP structures keep what a stall's report says of a request. All are offsets.
 */
typedef struct {
    /**
     * Of `request` in `ngx_http_log_ctx_t`.
     */
    size_t log_request;
    /**
     * Of `current_request` in `ngx_http_log_ctx_t`.
     */
    size_t log_current_request;
    /**
     * Of `main` in `ngx_http_request_t`.
     */
    size_t main;
    /**
     * Of `request_line` in `ngx_http_request_t`.
     */
    size_t request_line;
    /**
     * Of `uri` in `ngx_http_request_t`.
     */
    size_t uri;
    /**
     * Of `headers_in.server` in `ngx_http_request_t`.
     */
    size_t host;
    /**
     * Of `srv_conf` in `ngx_http_request_t`.
     */
    size_t srv_conf;
    /**
     * Of the core module's entry in that array.
     */
    size_t core_srv_conf;
    /**
     * Of `server_name` in `ngx_http_core_srv_conf_t`.
     */
    size_t server_name;
} ngx_evcore_http_layout_t;

/**
 * One fact about nginx's layouts, as the host's compiler sees it. `ngx_evcore_host.h` lists them.
 */
typedef struct {
    /**
     * `type.field`, a type alone for its size, or a configuration macro.
     */
    const char *name;
    /**
     * Where the field starts, in bits.
     */
    size_t offset;
    /**
     * The size in bits, or the macro's value.
     */
    size_t size;
} ngx_evcore_field_t;

/**
 * What the event loop needs from nginx. A field is named after the variable or function that
 * it points to, and may be null only where it says so.
 */
typedef struct {
    int (*clock_gettime)(int clock, struct timespec *time);
    void (*time_update)(void);
    int *event_timer_alarm;
    int *quit;
    /**
     * Where the signal handler leaves `ngx_quit`, for the loop to pass on when it is ready.
     */
    int *quit_signalled;
    const ngx_uint_t *exiting;
    ngx_queue_t *posted_events;
    ngx_queue_t *posted_accept_events;
    ngx_queue_t *posted_next_events;
    /**
     * OpenResty's queue, or null.
     */
    ngx_queue_t *posted_delayed_events;
    /**
     * Tengine's queue, or null.
     */
    ngx_queue_t *posted_commit;
    const ngx_uint_t *use_accept_mutex;
    const ngx_uint_t *accept_mutex_held;
    const ngx_msec_t *accept_mutex_delay;
    ngx_int_t *accept_disabled;
    ngx_int_t (*trylock_accept_mutex)(ngx_cycle_t *cycle);
    void (*unlock_accept_mutex)(void);
    const ngx_uint_t *event_flags;
    /**
     * The event method's own poll and dispatch.
     */
    ngx_int_t (*process_events)(ngx_cycle_t *cycle, ngx_msec_t timer, ngx_uint_t flags);
    /**
     * Whether the method is epoll, as nginx has it and unwrapped by any module.
     */
    ngx_uint_t (*is_plain_epoll)(void);
    /**
     * `epoll_wait` on nginx's instance.
     */
    int (*epoll_wait)(struct epoll_event *list, int size, int timeout);
    /**
     * Adds a listener to the poll, or takes it out.
     */
    void (*watch_listener)(ngx_connection_t *c, ngx_uint_t on);
    /**
     * Wakes another worker by its place in `ngx_processes`. Returns `NGX_OK` if it could.
     */
    ngx_int_t (*wake_worker)(ngx_int_t process_slot, int pid);
} ngx_evcore_loop_t;

/**
 * What the timers need from the program that hosts them. Every address must stay valid for
 * the life of the process. `ngx_evcore_describe_host()` fills in all but `log` and `event_loop`.
 */
typedef struct {
    /**
     * `NGX_EVCORE_VERSION`. This field and the next stay first in every version.
     */
    const char *version;
    /**
     * Writes one line. A null `log` means the process's own.
     */
    void (*log)(ngx_uint_t level, ngx_log_t *log, int err, const uint8_t *text, size_t len);
    /**
     * The layouts, as the host's compiler sees them.
     */
    const ngx_evcore_field_t *fields;
    /**
     * How many there are.
     */
    size_t nfields;
    /**
     * `&ngx_current_msec`
     */
    const ngx_msec_t *current_msec;
    /**
     * `&ngx_event_timer_rbtree`
     */
    ngx_rbtree_t *timer_tree;
    /**
     * `ngx_rbtree_insert`
     */
    void (*tree_insert)(ngx_rbtree_t *tree, ngx_rbtree_node_t *node);
    /**
     * `ngx_rbtree_delete`
     */
    void (*tree_delete)(ngx_rbtree_t *tree, ngx_rbtree_node_t *node);
    /**
     * `ngx_rbtree_next`
     */
    ngx_rbtree_node_t *(*tree_next)(ngx_rbtree_t *tree, ngx_rbtree_node_t *node);
    /**
     * `ngx_rbtree_insert_timer_value`
     */
    ngx_rbtree_insert_pt tree_place;
    /**
     * The rest of nginx; null in a program that hosts only the timers.
     */
    const ngx_evcore_loop_t *event_loop;
} ngx_evcore_host_t;

/**
 * A process's configuration.
 */
typedef struct {
    /**
     * 1 in an unpatched nginx, whose own `ngx_event_timer_init()` has run.
     */
    ngx_uint_t module;
    /**
     * 1 for `evcore_scheduling prompt`.
     */
    ngx_uint_t prompt;
    /**
     * 1 for `evcore_timers rbtree`.
     */
    ngx_uint_t rbtree;
    /**
     * 1 for `evcore_ledger on`.
     */
    ngx_uint_t ledger;
    /**
     * 1 for `multi_accept on`, which the caller has turned off for nginx's own handlers.
     */
    ngx_uint_t multi_accept;
    /**
     * 1 if the configuration uses `$evcore_loop_lag`.
     */
    ngx_uint_t lag;
    /**
     * `epoll_events`.
     */
    ngx_uint_t epoll_events;
    /**
     * The fewer of `worker_connections` and the descriptors that the process may open.
     */
    ngx_uint_t capacity;
    /**
     * `timer_resolution`, or 0.
     */
    ngx_msec_t timer_resolution;
    /**
     * `evcore_stall_threshold`, or 0 for off.
     */
    ngx_msec_t stall_threshold;
    /**
     * The worker's number, or -1 in a process that the status page leaves out.
     */
    ngx_int_t slot;
    /**
     * `ngx_process_slot`.
     */
    ngx_int_t process_slot;
} ngx_evcore_settings_t;

/**
 * Lists of timers. Each has a head that overlaps the next, three words on. From a head, `right`
 * leads through the list and back; it is null in a list that was never used.
 */
typedef struct {
    const ngx_rbtree_node_t *heads;
    size_t count;
} ngx_evcore_lists_t;

/**
 * Where to find each set of lists.
 */
typedef struct {
    const ngx_evcore_lists_t *sets[3];
} ngx_evcore_all_lists_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * For debuggers: every armed timer is a connection's own event, in one of these lists, or in
 * `ngx_event_timer_rbtree`.
 */
extern const ngx_evcore_all_lists_t ngx_evcore_timer_lists;

/**
 * Says what kind of timer `ev` has: one of the `NGX_EVCORE_TIMER_` values. Any other value
 * means unmarked. Call it before arming. The mark stays until the event is zeroed or marked
 * again. An event that is armed with its `delayed` flag set is pacing.
 *
 * ```c
 * tick->handler = send_next_frame;
 * ngx_evcore_mark_timer(tick, NGX_EVCORE_TIMER_PACING);
 * ngx_add_timer(tick, 20);
 *
 * ngx_evcore_mark_timer(&session->silence, NGX_EVCORE_TIMER_TIMEOUT);
 * ngx_add_timer(&session->silence, 5000);
 * ```
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `ev` is a live event.
 */
void ngx_evcore_mark_timer(ngx_event_t *ev, ngx_uint_t kind) NGX_EVCORE_CALL;

/**
 * Returns 1 if the running handler should return, because a tick is due or it has run for half a
 * millisecond. It costs one reading of the clock, and always returns 0 under
 * `evcore_scheduling stock`.
 *
 * Ask after each unit of work. A listener's handler then just returns. An edge-triggered one
 * will not be told of the rest of its input again, so it posts itself:
 *
 * ```c
 * while (read_one_packet(c) == NGX_OK) {
 *     if (ngx_evcore_should_yield()) {
 *         ngx_post_event(c->read, &ngx_posted_next_events);
 *         return;
 *     }
 * }
 * ```
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
ngx_uint_t ngx_evcore_should_yield(void)
NGX_EVCORE_CALL;

/**
 * Returns 1 under `evcore_scheduling prompt`, and otherwise 0.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
ngx_uint_t ngx_evcore_is_prompt(void) NGX_EVCORE_CALL;

/**
 * Moves every timer into `ngx_event_timer_rbtree`, where it and all later ones stay. A module
 * that walks that tree before shutdown can call this from its `init_process`.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
void ngx_evcore_use_rbtree(void) NGX_EVCORE_CALL;

/**
 * Returns the version of the library that is loaded, as a static string.
 */
const char *ngx_evcore_version(void) NGX_EVCORE_CALL;

/**
 * Starts the timer store. A second call forgets the armed timers, as on stock.
 * Returns `NGX_OK`, or `NGX_ERROR` if no host is attached.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
ngx_int_t ngx_event_timer_init(ngx_log_t *log) NGX_EVCORE_CALL;

/**
 * Arms `ev` to fire in `timer` milliseconds, or moves it if it is armed.
 *
 * An armed timer stays where it is if the new deadline is within 300 ms of the old one. Under
 * `evcore_scheduling prompt` a connection's own events and marked timeouts are exempt, and every
 * timer runs its whole delay from this call.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `ev` stays in place, and its `timer` untouched, until it has fired or been cancelled.
 */
void ngx_event_add_timer(ngx_event_t *ev,
                         ngx_msec_t timer)
NGX_EVCORE_CALL;

/**
 * Cancels the timer of `ev`, whose memory may then be freed at once.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `ev` is a live event.
 */
void ngx_event_del_timer(ngx_event_t *ev) NGX_EVCORE_CALL;

/**
 * Returns the milliseconds until `ngx_event_expire_timers()` should next be called, or
 * `NGX_TIMER_INFINITE`. It is never later than the earliest deadline, and it is that deadline
 * exactly if that was within 90 s at the last expiry.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
ngx_msec_t ngx_event_find_timer(void) NGX_EVCORE_CALL;

/**
 * Fires every timer that is due at `ngx_current_msec`, whatever its kind: by deadline, and for
 * equal deadlines in arming order. Under prompt scheduling, those of different connections that
 * are equal may fire in any order.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
void ngx_event_expire_timers(void) NGX_EVCORE_CALL;

/**
 * Returns `NGX_OK` if every armed timer is `cancelable`, and otherwise `NGX_AGAIN`.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
ngx_int_t ngx_event_no_timers_left(void) NGX_EVCORE_CALL;

/**
 * Runs the events of a queue until it is empty. It fires no timer, and a handler may call it.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `cycle` is live, and `posted` is an initialised queue of events.
 */
void ngx_event_process_posted(ngx_cycle_t *cycle, ngx_queue_t *posted) NGX_EVCORE_CALL;

/**
 * Marks the events of `ngx_posted_next_events` ready, and moves them to `ngx_posted_events`.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `cycle` is live, and the host table has an event loop.
 */
void ngx_event_move_posted_next(ngx_cycle_t *cycle) NGX_EVCORE_CALL;

/**
 * Runs one iteration of the event loop.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `cycle` is live, and `ngx_evcore_start()` has been called in this process.
 */
void ngx_process_events_and_timers(ngx_cycle_t *cycle) NGX_EVCORE_CALL;

/**
 * `ngx_rbtree_delete()` on `ngx_event_timer_rbtree`.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `node` is the `timer` of a live event.
 */
void ngx_evcore_delete_timer(ngx_rbtree_node_t *node) NGX_EVCORE_CALL;

/**
 * Says that the cleanup handlers of `pool` are about to run, so that a timer armed inside it can
 * be refused. Returns the value to give to `ngx_evcore_leave_pool()`. Off the event loop's
 * thread, both do nothing.
 *
 * # Safety
 *
 * - `pool` is live until that call.
 */
ngx_pool_t *ngx_evcore_enter_pool(ngx_pool_t *pool)
NGX_EVCORE_CALL;

/**
 * Says that the cleanup handlers of `pool` have run, and that its memory is about to be freed.
 *
 * # Safety
 *
 * - `pool` is live, and `outer` is what `ngx_evcore_enter_pool()` returned for it.
 */
void ngx_evcore_leave_pool(ngx_pool_t *pool, ngx_pool_t *outer) NGX_EVCORE_CALL;

/**
 * Maps the memory that holds the workers' figures, unless it is mapped already. Call it before
 * the workers are forked. Returns `NGX_OK`, or logs why not and returns `NGX_ERROR`.
 *
 * # Safety
 *
 * - Call it on the thread that attached the host.
 */
ngx_int_t ngx_evcore_create_zone(void) NGX_EVCORE_CALL;

/**
 * Renders all workers' figures in one of the `NGX_EVCORE_STATUS_` formats, and returns what
 * `receive` returns for them.
 *
 * # Safety
 *
 * - Call it on the event loop's thread, after `ngx_evcore_start()`.
 * - `receive` may be called with `data`.
 */
ngx_int_t ngx_evcore_status(ngx_uint_t format,
                            ngx_int_t (*receive)(void *data, const ngx_evcore_page_t *page),
                            void *data)
NGX_EVCORE_CALL;

/**
 * Returns how many milliseconds the request that the running handler works for has waited for
 * this worker, in the kernel too. For a timer that belongs to no request, it is how late that is.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
ngx_msec_t ngx_evcore_loop_lag(void)
NGX_EVCORE_CALL;

/**
 * The same for the current request of `c`; or with `in_all`, for all of that connection's life.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `c` is a live connection.
 */
ngx_msec_t ngx_evcore_connection_lag(ngx_connection_t *c, ngx_uint_t in_all) NGX_EVCORE_CALL;

/**
 * Lets the reports of stalls name HTTP requests. Call it in each worker, as it starts.
 *
 * # Safety
 *
 * - `layout` is readable.
 */
void ngx_evcore_describe_http(const ngx_evcore_http_layout_t *layout) NGX_EVCORE_CALL;

/**
 * Checks the host's layouts against the library's, and keeps a copy of the table. It comes
 * before every other call. Returns `NGX_OK`, or logs the first difference and returns `NGX_ERROR`.
 *
 * # Safety
 *
 * - Call it on the thread that will run the event loop.
 * - `host` is as its type describes.
 */
ngx_int_t ngx_evcore_attach(const ngx_evcore_host_t *host)
NGX_EVCORE_CALL;

/**
 * Readies the event loop in a process, once `ngx_event_process_init()` has run there.
 *
 * # Safety
 *
 * - Call it on the event loop's thread, outside any handler.
 * - The host table has an event loop, `settings` is readable, and `cycle` is live.
 * - The cycle's arrays of connections and events are never freed while the loop is in use.
 */
void ngx_evcore_start(ngx_cycle_t *cycle,
                      const ngx_evcore_settings_t *settings)
NGX_EVCORE_CALL;

/**
 * Leaves this process's counters to its successor. Call it as the process exits.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
void ngx_evcore_stop(void) NGX_EVCORE_CALL;

/**
 * The event method's `process_events`, for the module form: one iteration of the event loop.
 *
 * # Safety
 *
 * - Only nginx's own `ngx_process_events_and_timers()` calls it, after `ngx_evcore_start()`.
 */
ngx_int_t ngx_evcore_process_events(ngx_cycle_t *cycle,
                                    ngx_msec_t timer,
                                    ngx_uint_t flags)
NGX_EVCORE_CALL;

/**
 * Makes room for the workers that are about to be forked to share their load; with 0, they will
 * not. Returns `NGX_OK`, or logs why not and returns `NGX_ERROR`.
 *
 * # Safety
 *
 * - Call it on the thread that attached the host.
 */
ngx_int_t ngx_evcore_create_seats(ngx_uint_t workers) NGX_EVCORE_CALL;

/**
 * Says that the running handler has made progress for which it may re-arm `ev`. Where stock's
 * inline code would skip that, the timeout is lengthened to match.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 * - `ev` is a live event.
 */
void ngx_evcore_note_progress(ngx_event_t *ev) NGX_EVCORE_CALL;

/**
 * `ngx_event_find_timer()`, in either form. An unpatched nginx's own knows of no timer.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
ngx_msec_t ngx_evcore_find_timer(void) NGX_EVCORE_CALL;

/**
 * `ngx_event_expire_timers()`, in either form.
 *
 * # Safety
 *
 * - Call it on the event loop's thread.
 */
void ngx_evcore_expire_timers(void) NGX_EVCORE_CALL;

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* _NGX_EVCORE_H_INCLUDED_ */
