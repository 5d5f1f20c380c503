//! The functions that replace nginx's own, under their names.

use crate::event_loop::{self, posted};
use crate::nginx::sys::*;
use crate::nginx::{Cycle, Event, Queue, host};
use crate::timers::TIMERS;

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
    TIMERS.init();
    NGX_OK as ngx_int_t
}

/// Arms `ev` to fire in `timer` milliseconds, or moves it if it is armed.
///
/// An armed timer stays where it is if the new deadline is within 300 ms of the old one. Under
/// `evcore_scheduling prompt` a timeout is exempt, and runs its full length from this call.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `ev` stays in place, and its `timer` untouched, until it has fired or been cancelled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_add_timer(ev: *mut ngx_event_t, timer: ngx_msec_t) {
    // SAFETY: the caller's promise.
    TIMERS.arm(unsafe { Event::from_raw(ev) }, timer);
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
    TIMERS.cancel(unsafe { Event::from_raw(ev) });
}

/// Returns the milliseconds until `ngx_event_expire_timers()` should next be called, or
/// `NGX_TIMER_INFINITE`. It is never later than the earliest deadline, and it is that deadline
/// exactly if that was within 75 s at the last expiry.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_find_timer() -> ngx_msec_t {
    TIMERS.find()
}

/// Fires every timer that is due at `ngx_current_msec`, whatever its kind: by deadline, and for
/// equal deadlines in arming order.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_expire_timers() {
    TIMERS.expire(|due| due.event.call());
}

/// Returns `NGX_OK` if every armed timer is `cancelable`, and otherwise `NGX_AGAIN`.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_event_no_timers_left() -> ngx_int_t {
    if TIMERS.events().all(Event::cancelable) {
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
    posted::drain(cycle, queue, Event::call);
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
    posted::move_next(unsafe { Cycle::from_raw(cycle) });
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
    event_loop::iterate(unsafe { Cycle::from_raw(cycle) });
}
