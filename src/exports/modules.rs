//! What modules may call beyond nginx's own functions.

use std::ffi::c_char;

use crate::nginx::Event;
use crate::nginx::sys::*;
use crate::timers::{Mark, set_mark};
use crate::worker::WORKER;

/// Defined wherever this interface is available, and raised when it grows. A module that must
/// also build against stock nginx puts its calls inside `#ifdef NGX_EVCORE_API`.
pub const NGX_EVCORE_API: u32 = 1;

/// The default kind. Such a timer is a timeout: it fires after the input that came before its
/// deadline. It becomes a tick once it has re-armed itself three times running, for under a second.
pub const NGX_EVCORE_TIMER_UNMARKED: usize = 0;

/// A tick: a timer that waits for no input. It fires as soon as the running handler returns.
pub const NGX_EVCORE_TIMER_PACING: usize = 1;

/// A timer that guards input, and is never taken for a tick. It runs its full length from its latest arming, and fires only
/// after all input that came before its deadline, datagrams on a listener included. A
/// connection's own read and write events are timeouts already.
pub const NGX_EVCORE_TIMER_TIMEOUT: usize = 2;

/// Says what kind of timer `ev` has: one of the `NGX_EVCORE_TIMER_` values. Any other value
/// means unmarked. Call it before arming. The mark stays until the event is zeroed or marked
/// again. An event that is armed with its `delayed` flag set is pacing.
///
/// ```c
/// tick->handler = send_next_frame;
/// ngx_evcore_mark_timer(tick, NGX_EVCORE_TIMER_PACING);
/// ngx_add_timer(tick, 20);
///
/// ngx_evcore_mark_timer(&session->silence, NGX_EVCORE_TIMER_TIMEOUT);
/// ngx_add_timer(&session->silence, 5000);
/// ```
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `ev` is a live event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_mark_timer(ev: *mut ngx_event_t, kind: ngx_uint_t) {
    let mark = match kind {
        NGX_EVCORE_TIMER_PACING => Mark::Pacing,
        NGX_EVCORE_TIMER_TIMEOUT => Mark::Timeout,
        _ => Mark::None,
    };
    // SAFETY: the caller's promise.
    set_mark(unsafe { Event::from_raw(ev) }.timer(), mark);
}

/// Returns 1 if the running handler should return, because a tick is due or it has run for half a
/// millisecond. It costs one reading of the clock, and always returns 0 under
/// `evcore_scheduling stock`.
///
/// Ask after each unit of work. A listener's handler then just returns. An edge-triggered one
/// will not be told of the rest of its input again, so it posts itself:
///
/// ```c
/// while (read_one_packet(c) == NGX_OK) {
///     if (ngx_evcore_should_yield()) {
///         ngx_post_event(c->read, &ngx_posted_next_events);
///         return;
///     }
/// }
/// ```
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_should_yield() -> ngx_uint_t {
    WORKER.should_give_way().into()
}

/// Returns 1 under `evcore_scheduling prompt`, and otherwise 0.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_is_prompt() -> ngx_uint_t {
    WORKER.is_prompt().into()
}

/// Moves every timer into `ngx_event_timer_rbtree`, where it and all later ones stay. A module
/// that walks that tree before shutdown can call this from its `init_process`.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_use_rbtree() {
    WORKER.move_timers_to_tree();
}

/// Returns the version of the library that is loaded, as a static string.
#[unsafe(no_mangle)]
pub extern "C" fn ngx_evcore_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
