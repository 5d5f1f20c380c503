//! The functions that replace nginx's own, under their names, and those that only the patch calls.

use super::hosting::{is_loop_thread, ngx_evcore_expire_timers};
use crate::nginx::sys::*;
use crate::nginx::{Cycle, Event, Node, Pool, Queue, host};
use crate::worker::{self, WORKER};

/// Starts the timer store. A second call forgets the armed timers, as on stock.
/// Returns `NGX_OK`, or `NGX_ERROR` if no host is attached.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_timer_init(log: *mut ngx_log_t) -> ngx_int_t {
    let _ = log;
    if host().timer_tree.is_null() {
        return NGX_ERROR as ngx_int_t;
    }
    WORKER.timers.init();
    NGX_OK as ngx_int_t
}

/// Arms `ev` to fire in `timer` milliseconds, or moves it if it is armed.
///
/// An armed timer stays where it is if the new deadline is within 300 ms of the old one. Under
/// `evcore_scheduling prompt` a connection's own events and marked timeouts are exempt, and every
/// timer runs its whole delay from this call.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `ev` stays in place, and its `timer` untouched, until it has fired or been cancelled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_add_timer(ev: *mut ngx_event_t, timer: ngx_msec_t) {
    // SAFETY: the caller's promise.
    WORKER.timers.arm(unsafe { Event::from_raw(ev) }, timer);
}

/// Cancels the timer of `ev`, whose memory may then be freed at once.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `ev` is a live event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_del_timer(ev: *mut ngx_event_t) {
    // SAFETY: the caller's promise.
    WORKER.timers.cancel(unsafe { Event::from_raw(ev) });
}

/// Returns the milliseconds until `ngx_event_expire_timers()` should next be called, or
/// `NGX_TIMER_INFINITE`. It is never later than the earliest deadline, and it is that deadline
/// exactly if that was within 90 s at the last expiry.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_find_timer() -> ngx_msec_t {
    WORKER.timers.find()
}

/// Fires every timer that is due at `ngx_current_msec`, whatever its kind: by deadline, and for
/// equal deadlines in arming order. Under prompt scheduling, those of different connections that
/// are equal may fire in any order.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_expire_timers() {
    // SAFETY: the same promise.
    unsafe { ngx_evcore_expire_timers() }
}

/// Returns `NGX_OK` if every armed timer is `cancelable`, and otherwise `NGX_AGAIN`.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_no_timers_left() -> ngx_int_t {
    if WORKER.timers.tree().placeholder().cancelable()
        && WORKER.timers.events().all(Event::cancelable)
    {
        NGX_OK as ngx_int_t
    } else {
        NGX_AGAIN as ngx_int_t
    }
}

/// Runs the events of a queue until it is empty. It fires no timer, and a handler may call it.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `cycle` is live, and `posted` is an initialised queue of events.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_process_posted(
    cycle: *mut ngx_cycle_t,
    posted: *mut ngx_queue_t,
) {
    // SAFETY: the caller's promise.
    let (cycle, queue) = unsafe { (Cycle::from_raw(cycle), Queue::from_raw(posted)) };
    // SAFETY: nothing is borrowed, and the queue is read afresh for each event.
    worker::drain(cycle, queue, |event| unsafe { event.call() });
}

/// Marks the events of `ngx_posted_next_events` ready, and moves them to `ngx_posted_events`.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `cycle` is live, and the host table has an event loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_move_posted_next(cycle: *mut ngx_cycle_t) {
    // SAFETY: the caller's promise.
    worker::move_next(unsafe { Cycle::from_raw(cycle) });
}

/// Runs one iteration of the event loop.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `cycle` is live, and `ngx_evcore_start()` has been called in this process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_process_events_and_timers(cycle: *mut ngx_cycle_t) {
    // SAFETY: the caller's promise.
    WORKER.process_events_and_timers(unsafe { Cycle::from_raw(cycle) });
}

/// `ngx_rbtree_delete()` on `ngx_event_timer_rbtree`.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `node` is the `timer` of a live event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_delete_timer(node: *mut ngx_rbtree_node_t) {
    // SAFETY: the caller's promise.
    WORKER.timers.delete(unsafe { Node::from_raw(node) });
}

/// Says that the cleanup handlers of `pool` are about to run, so that a timer armed inside it can
/// be refused. Returns the value to give to `ngx_evcore_leave_pool()`. Off the event loop's
/// thread, both do nothing.
///
/// # Safety
///
/// - `pool` is live until that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_enter_pool(pool: *mut ngx_pool_t) -> *mut ngx_pool_t {
    if !is_loop_thread() {
        return std::ptr::null_mut();
    }
    // SAFETY: the caller's promise.
    Pool::into_raw(WORKER.timers.set_dying_pool(unsafe { Pool::from_raw(pool) }))
}

/// Says that the cleanup handlers of `pool` have run, and that its memory is about to be freed.
///
/// # Safety
///
/// - `pool` is live, and `outer` is what `ngx_evcore_enter_pool()` returned for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_leave_pool(pool: *mut ngx_pool_t, outer: *mut ngx_pool_t) {
    if is_loop_thread() {
        // SAFETY: the caller's promise. An outer pool is still inside its own teardown.
        let (pool, outer) = unsafe { (Pool::from_raw(pool), Pool::from_raw(outer)) };
        WORKER.timers.set_dying_pool(outer);
        pool.into_iter().for_each(|pool| WORKER.timers.pool_freed(pool));
    }
}
