//! Seeing into the loop.

use std::ffi::c_void;

use crate::event_loop::{self, lag};
use crate::nginx::log::{EMERG, Log};
use crate::nginx::sys::*;
use crate::observe::Format;
use crate::timers::TIMERS;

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
    let Err(error) = event_loop::OBSERVER.create_zone() else { return NGX_OK as ngx_int_t };
    let errno = error.raw_os_error().unwrap_or(0);
    Log::PROCESS.write(EMERG, errno, format_args!("evcore: mmap() of the statistics failed"));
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
    let (content_type, body) = event_loop::status(format);
    let page = ngx_evcore_page_t {
        content_type: content_type.as_ptr(),
        content_type_len: content_type.len(),
        body: body.as_ptr(),
        body_len: body.len(),
    };
    // SAFETY: the caller's promise; the page outlives the call.
    unsafe { receive(data, &page) }
}

/// Returns how many milliseconds the event now being handled may have waited for this worker, in
/// the kernel too. It is the value of `$evcore_loop_lag`.
///
/// # Safety
///
/// - Call it on the event loop's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_loop_lag() -> ngx_msec_t {
    lag::current()
}

/// An array of list heads. Each list links timers through `timer.left` and `timer.right`.
#[repr(C)]
pub struct ngx_evcore_lists_t {
    pub heads: *const ngx_queue_t,
    pub count: usize,
}

// SAFETY: the library never reads through the pointer; it is there for a debugger.
unsafe impl Sync for ngx_evcore_lists_t {}

/// For debuggers: every armed timer is in one of these lists or in `ngx_event_timer_rbtree`.
#[unsafe(no_mangle)]
#[allow(non_upper_case_globals)]
pub static ngx_evcore_timer_lists: [ngx_evcore_lists_t; 3] = {
    const fn describe<T>(heads: &[T]) -> ngx_evcore_lists_t {
        ngx_evcore_lists_t { heads: heads.as_ptr().cast(), count: heads.len() }
    }
    let [waiting, far, near] = TIMERS.0.heads();
    [describe(waiting), describe(far), describe(near)]
};
