//! nginx as the library sees it. Only this layer knows layouts or follows raw pointers.
//!
//! The wrappers are copyable handles with safe methods. Making one from a pointer is the unsafe
//! step, and it promises that the structure outlives every use of the handle. A handler may free
//! events, so [`Event::call`] is unsafe too. Connections and their own events are never freed.

pub(crate) mod accept_queue;
pub(crate) mod client;
mod connection;
mod event;
mod host;
mod layout;
mod listener;
pub(crate) mod log;
pub(crate) mod log_files;
mod loop_host;
pub(crate) mod memory;
mod node;
mod node_lists;
pub(crate) mod objects;
mod pool;
mod queue;
mod ready;
pub(crate) mod symbols;
pub mod sys;
pub(crate) mod text;
mod tree;

pub(crate) use connection::{Connection, ConnectionTable, Cycle};
pub(crate) use event::Event;
pub use host::ngx_evcore_host_t;
pub(crate) use host::{attach, host};
pub use layout::ngx_evcore_field_t;
pub(crate) use listener::Listener;
pub(crate) use loop_host::LoopHost;
pub use loop_host::ngx_evcore_loop_t;
pub(crate) use node::{Node, RED, Tail};
pub(crate) use node_lists::{Broken, NodeLists, Sentinel, Walk};
pub(crate) use pool::Pool;
pub(crate) use queue::Queue;
pub(crate) use ready::{Ready, ReadyList};
pub(crate) use tree::{InsertHook, Tree};

/// A time in milliseconds on nginx's clock, which may wrap.
pub(crate) type Msec = sys::ngx_msec_t;

/// Whether nginx was configured `--with-debug`.
pub(crate) const DEBUG: bool = cfg!(ngx_debug);

/// The poll timeout that means "until something happens".
pub(crate) const INFINITE: Msec = Msec::MAX;

/// Whether `a` is strictly earlier than `b`.
#[inline]
pub(crate) fn before(a: Msec, b: Msec) -> bool {
    (a.wrapping_sub(b) as isize) < 0
}

/// The earlier of two times.
#[inline]
pub(crate) fn earlier(a: Msec, b: Msec) -> Msec {
    if before(b, a) { b } else { a }
}

/// The later of two times.
#[inline]
pub(crate) fn later(a: Msec, b: Msec) -> Msec {
    if before(a, b) { b } else { a }
}

/// A global that only the event loop's thread touches.
#[repr(transparent)]
pub(crate) struct Global<T>(pub T);

// SAFETY: every export that reaches a `Global` requires its caller to be on the event loop's
// thread, so the value is never in fact shared.
unsafe impl<T> Sync for Global<T> {}

impl<T> std::ops::Deref for Global<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Asks the processor to load a cache line. Any address will do: a prefetch never faults.
#[inline]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and the instruction accesses no memory architecturally.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction accesses no memory architecturally.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nostack, nomem));
    }
    let _ = address;
}
