//! What the patch and the glue call, and what a program that hosts the library calls.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::event_loop::{self, Settings};
use crate::nginx::log::{ALERT, log};
use crate::nginx::sys::*;
use crate::nginx::{self, Cycle, Node, Pool, ngx_evcore_host_t};
use crate::timers::TIMERS;

/// A process's configuration.
#[repr(C)]
pub struct ngx_evcore_settings_t {
    /// 1 for `evcore_scheduling prompt`.
    pub prompt: ngx_uint_t,
    /// 1 for `evcore_timers rbtree`.
    pub rbtree: ngx_uint_t,
    /// `timer_resolution`, or 0.
    pub timer_resolution: ngx_msec_t,
    /// `evcore_stall_threshold`, or 0 for off.
    pub stall_threshold: ngx_msec_t,
    /// The worker's number, or -1 in a process that the status page leaves out.
    pub slot: ngx_int_t,
}

/// Checks the host's layouts against the library's, and keeps a copy of the table. It comes
/// before every other call. Returns `NGX_OK`, or logs the first difference and returns `NGX_ERROR`.
///
/// # Safety
///
/// - Call it on the thread that will run the event loop.
/// - `host` is as its type describes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_attach(host: *const ngx_evcore_host_t) -> ngx_int_t {
    // SAFETY: the caller's promise.
    if !unsafe { nginx::attach(host) } {
        return NGX_ERROR as ngx_int_t;
    }
    TIMERS.forget();
    // A Rust program that links the crate has its own way with panics.
    if cfg!(panic = "abort") {
        std::panic::set_hook(Box::new(|panic| {
            log!(ALERT, "evcore: {}", panic.to_string().replace('\n', " "));
        }));
    }
    NGX_OK as ngx_int_t
}

/// Readies the event loop in a process, once `ngx_event_process_init()` has run there.
///
/// # Safety
///
/// - Call it on the event loop's thread, outside any handler.
/// - The host table has an event loop, `settings` is readable, and `cycle` is live.
/// - The cycle's arrays of connections and events are never freed while the loop is in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_start(
    cycle: *mut ngx_cycle_t,
    settings: *const ngx_evcore_settings_t,
) {
    // SAFETY: the caller's promise.
    let (cycle, settings) = unsafe { (Cycle::from_raw(cycle), &*settings) };
    let stall_threshold = match settings.stall_threshold as u64 {
        0 => u64::MAX,
        msec => msec.saturating_mul(1_000_000),
    };
    LOOP_THREAD.store(this_thread(), Relaxed);
    event_loop::start(
        cycle,
        Settings {
            prompt: settings.prompt != 0,
            tree: settings.rbtree != 0,
            timer_resolution: settings.timer_resolution != 0,
            stall_threshold,
            slot: settings.slot.try_into().ok(),
        },
    );
}

/// Leaves this process's counters to its successor. Call it as the process exits.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_stop() {
    event_loop::OBSERVER.stop();
    // Timers may well be armed in the pools that an exiting process destroys.
    LOOP_THREAD.store(0, Relaxed);
}

/// `ngx_rbtree_insert()` on `ngx_event_timer_rbtree`, as a module built for stock nginx calls it.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `node` is the `timer` of an unarmed event, with its key set. The event stays in place until
///   it has fired or been cancelled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_insert_timer(node: *mut ngx_rbtree_node_t) {
    // SAFETY: the caller's promise.
    TIMERS.insert(unsafe { Node::from_raw(node) });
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
    TIMERS.delete(unsafe { Node::from_raw(node) });
}

/// Moves every timer into `ngx_event_timer_rbtree`, where it and all later ones stay. A module
/// that walks that tree before shutdown can call this from its `init_process`.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_use_rbtree() {
    event_loop::move_timers_to_tree();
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
    Pool::into_raw(TIMERS.set_dying_pool(unsafe { Pool::from_raw(pool) }))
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
        TIMERS.set_dying_pool(outer);
        pool.into_iter().for_each(event_loop::pool_freed);
    }
}

/// Modules destroy pools of their own on thread-pool threads too.
static LOOP_THREAD: AtomicUsize = AtomicUsize::new(0);

fn is_loop_thread() -> bool {
    LOOP_THREAD.load(Relaxed) == this_thread()
}

fn this_thread() -> usize {
    // SAFETY: pthread_self has no preconditions.
    unsafe { libc::pthread_self() as usize }
}
