//! What the reports of stalls need to be told.

use crate::nginx::client::{HTTP_LAYOUT, ngx_evcore_http_layout_t};

/// Lets the reports of stalls name HTTP requests. Call it in each worker, as it starts.
///
/// # Safety
///
/// - `layout` is readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ngx_evcore_describe_http(layout: *const ngx_evcore_http_layout_t) {
    // SAFETY: the caller's promise.
    HTTP_LAYOUT.get_or_init(|| unsafe { *layout });
}
