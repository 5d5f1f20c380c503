//! Seeing into the loop.

use std::ffi::c_void;
use std::io;

use crate::nginx::Connection;
use crate::nginx::log::{EMERG, Log};
use crate::nginx::sys::*;
use crate::observe::Format;
use crate::worker::WORKER;

/// The status page as JSON.
pub const NGX_EVCORE_STATUS_JSON: usize = 1;

/// The status page in Prometheus's text format.
pub const NGX_EVCORE_STATUS_PROMETHEUS: usize = 2;

/// A rendered status page. Its strings have no terminator.
#[repr(C)]
pub struct ngx_evcore_page_t {
    /// Static.
    pub content_type: *const u8,
    pub content_type_len: usize,
    /// Valid only during the call that receives it.
    pub body: *const u8,
    pub body_len: usize,
}

/// Maps the memory that holds the workers' figures, unless it is mapped already. Call it before
/// the workers are forked. Returns `NGX_OK`, or logs why not and returns `NGX_ERROR`.
///
/// # Safety
///
/// - Call it on the thread that attached the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_create_zone() -> ngx_int_t {
    mapped(WORKER.observer.create_zone(), "statistics")
}

pub(super) fn mapped(result: io::Result<()>, what: &str) -> ngx_int_t {
    let Err(error) = result else { return NGX_OK as ngx_int_t };
    let errno = error.raw_os_error().unwrap_or(0);
    Log::PROCESS.write(EMERG, errno, format_args!("evcore: mmap() of the {what} failed"));
    NGX_ERROR as ngx_int_t
}

/// Renders all workers' figures in one of the `NGX_EVCORE_STATUS_` formats, and returns what
/// `receive` returns for them.
///
/// # Safety
///
/// - Call it on the event loop's thread, after `ngx_evcore_start()`.
/// - `receive` may be called with `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_status(
    format: ngx_uint_t,
    receive: unsafe extern "C" fn(data: *mut c_void, page: *const ngx_evcore_page_t) -> ngx_int_t,
    data: *mut c_void,
) -> ngx_int_t {
    let format = if format == NGX_EVCORE_STATUS_JSON { Format::Json } else { Format::Prometheus };
    let (content_type, body) = WORKER.status(format);
    let page = ngx_evcore_page_t {
        content_type: content_type.as_ptr(),
        content_type_len: content_type.len(),
        body: body.as_ptr(),
        body_len: body.len(),
    };
    // SAFETY: the caller's promise; the page outlives the call.
    unsafe { receive(data, &page) }
}

/// Returns how many milliseconds the request that the running handler works for has waited for
/// this worker, in the kernel too. For a timer that belongs to no request, it is how late that is.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_loop_lag() -> ngx_msec_t {
    WORKER.lag(None, false)
}

/// The same for the current request of `c`; or with `in_all`, for all of that connection's life.
///
/// # Safety
///
/// - Call it on the event loop's thread.
/// - `c` is a live connection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_connection_lag(
    c: *mut ngx_connection_t,
    in_all: ngx_uint_t,
) -> ngx_msec_t {
    // SAFETY: the caller's promise.
    WORKER.lag(Some(unsafe { Connection::from_raw(c) }), in_all != 0)
}

/// Lists of timers. Each has a head that overlaps the next, three words on. From a head, `right`
/// leads through the list and back; it is null in a list that was never used.
#[repr(C)]
pub struct ngx_evcore_lists_t {
    pub heads: *const ngx_rbtree_node_t,
    pub count: usize,
}

/// Where to find each set of lists.
#[repr(C)]
pub struct ngx_evcore_all_lists_t {
    pub sets: [*const ngx_evcore_lists_t; 3],
}

// SAFETY: the library never reads through the pointers; they are there for a debugger.
unsafe impl Sync for ngx_evcore_all_lists_t {}

/// For debuggers: every armed timer is a connection's own event, in one of these lists, or in
/// `ngx_event_timer_rbtree`.
#[unsafe(no_mangle)]
#[allow(non_upper_case_globals)]
pub static ngx_evcore_timer_lists: ngx_evcore_all_lists_t = {
    let [lines, ticks, timeouts] = WORKER.0.timers.lists();
    ngx_evcore_all_lists_t { sets: [lines.cast(), ticks.cast(), timeouts.cast()] }
};
