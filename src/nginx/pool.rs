//! The memory that a pool is about to free.

use std::iter::successors;
use std::ops::Range;

use super::sys::ngx_pool_t;

/// A pool.
#[derive(Clone, Copy)]
pub struct Pool(*mut ngx_pool_t);

impl Pool {
    /// # Safety
    ///
    /// `pool` is null, or live while the handle is used.
    pub unsafe fn from_raw(pool: *mut ngx_pool_t) -> Option<Pool> {
        (!pool.is_null()).then_some(Pool(pool))
    }

    pub fn into_raw(pool: Option<Pool>) -> *mut ngx_pool_t {
        pool.map_or(std::ptr::null_mut(), |pool| pool.0)
    }

    /// The addresses of its blocks and of its large allocations.
    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: a live pool's blocks are live. Each has `d`; only the first has the rest.
        let next = |block: &*mut ngx_pool_t| Some(unsafe { (**block).d.next });
        let blocks = successors(Some(self.0), move |block| next(block).filter(|b| !b.is_null()))
            // SAFETY: as above.
            .map(|block| block.addr()..unsafe { (*block).d.end }.addr());

        // SAFETY: the list of large allocations lives in the pool's blocks.
        let first = unsafe { (*self.0).large.as_ref() };
        // SAFETY: as above.
        let large = successors(first, |large| unsafe { large.next.as_ref() }).map(|large| {
            // SAFETY: `alloc` is null or came from malloc or memalign.
            let size = unsafe { libc::malloc_usable_size(large.alloc) };
            large.alloc.addr()..large.alloc.addr() + size
        });
        blocks.chain(large)
    }
}
