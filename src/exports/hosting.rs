//! What the patch and the glue call, and what a program that hosts the library calls.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::nginx::log::{ALERT, log};
use crate::nginx::sys::*;
use crate::nginx::{self, Cycle, Event, Node, ngx_evcore_host_t};
use crate::worker::{Settings, WORKER};

/// A process's configuration.
#[repr(C)]
pub struct ngx_evcore_settings_t {
    /// 1 in an unpatched nginx, whose own `ngx_event_timer_init()` has run.
    pub module: ngx_uint_t,
    /// 1 for `evcore_scheduling prompt`.
    pub prompt: ngx_uint_t,
    /// 1 for `evcore_timers rbtree`.
    pub rbtree: ngx_uint_t,
    /// 1 for `evcore_ledger on`.
    pub ledger: ngx_uint_t,
    /// 1 for `multi_accept on`, which the caller has turned off for nginx's own handlers.
    pub multi_accept: ngx_uint_t,
    /// 1 if the configuration uses `$evcore_loop_lag`.
    pub lag: ngx_uint_t,
    /// `epoll_events`.
    pub epoll_events: ngx_uint_t,
    /// The fewer of `worker_connections` and the descriptors that the process may open.
    pub capacity: ngx_uint_t,
    /// `timer_resolution`, or 0.
    pub timer_resolution: ngx_msec_t,
    /// `evcore_stall_threshold`, or 0 for off.
    pub stall_threshold: ngx_msec_t,
    /// The worker's number, or -1 in a process that the status page leaves out.
    pub slot: ngx_int_t,
    /// `ngx_process_slot`.
    pub process_slot: ngx_int_t,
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
    WORKER.timers.attach(insert_timer);
    // An unpatched nginx initialises the tree itself, in each worker.
    if cfg!(feature = "patched") {
        WORKER.timers.hook_tree();
    }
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
    let stall_threshold = (settings.stall_threshold as u64).saturating_mul(1_000_000);
    LOOP_THREAD.store(this_thread(), Relaxed);
    WORKER.start(
        cycle,
        Settings {
            is_module: settings.module != 0,
            prompt: settings.prompt != 0,
            tree: settings.rbtree != 0,
            ledger: settings.ledger != 0,
            timer_resolution: settings.timer_resolution != 0,
            multi_accept: settings.multi_accept != 0,
            wants_lag: settings.lag != 0,
            epoll_events: settings.epoll_events,
            capacity: settings.capacity,
            stall_threshold: Some(stall_threshold).filter(|&threshold| threshold != 0),
            slot: settings.slot.try_into().ok(),
            process_slot: settings.process_slot as u32,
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
    WORKER.observer.stop();
    // Timers may well be armed in the pools that an exiting process destroys.
    LOOP_THREAD.store(0, Relaxed);
}

/// The event method's `process_events`, for the module form: one iteration of the event loop.
///
/// # Safety
///
/// - Only nginx's own `ngx_process_events_and_timers()` calls it, after `ngx_evcore_start()`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_process_events(
    cycle: *mut ngx_cycle_t,
    timer: ngx_msec_t,
    flags: ngx_uint_t,
) -> ngx_int_t {
    // SAFETY: nginx passes its live cycle.
    let cycle = unsafe { Cycle::from_raw(cycle) };
    WORKER.process_events(cycle, timer, flags & NGX_POST_EVENTS as usize != 0);
    NGX_OK as ngx_int_t
}

/// Makes room for the workers that are about to be forked to share their load; with 0, they will
/// not. Returns `NGX_OK`, or logs why not and returns `NGX_ERROR`.
///
/// # Safety
///
/// - Call it on the thread that attached the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_create_seats(workers: ngx_uint_t) -> ngx_int_t {
    super::status::mapped(WORKER.balance.create_seats(workers), "workers' load")
}

/// Says that the running handler has made progress for which it may re-arm `ev`. Where stock's
/// inline code would skip that, the timeout is lengthened to match.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `ev` is a live event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_note_progress(ev: *mut ngx_event_t) {
    // SAFETY: the caller's promise.
    WORKER.note_progress(unsafe { Event::from_raw(ev) });
}

/// `ngx_event_find_timer()`, in either form. An unpatched nginx's own knows of no timer.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_find_timer() -> ngx_msec_t {
    WORKER.timers.find()
}

/// `ngx_event_expire_timers()`, in either form.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_expire_timers() {
    // SAFETY: the store holds no borrow while it fires, and looks for each timer afresh.
    WORKER.timers.expire(|due| unsafe { due.event.call() });
}

/// The timer tree's `insert` function.
unsafe extern "C" fn insert_timer(
    _root: *mut ngx_rbtree_node_t,
    node: *mut ngx_rbtree_node_t,
    _sentinel: *mut ngx_rbtree_node_t,
) {
    // SAFETY: what goes into that tree is the `timer` of an event, which stays in place until it
    // has fired or been cancelled.
    WORKER.timers.insert(unsafe { Node::from_raw(node) });
}

/// Modules destroy pools of their own on thread-pool threads too.
static LOOP_THREAD: AtomicUsize = AtomicUsize::new(0);

#[cfg(feature = "patched")]
pub(super) fn is_loop_thread() -> bool {
    LOOP_THREAD.load(Relaxed) == this_thread()
}

fn this_thread() -> usize {
    // SAFETY: pthread_self has no preconditions.
    unsafe { libc::pthread_self() as usize }
}
