//! `ngx_event_t`.

use std::mem::offset_of;

use super::log::Log;
use super::sys::{ngx_connection_t, ngx_event_t, ngx_rbtree_node_t};
use super::{Node, prefetch};

/// An event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Event(pub(super) *mut ngx_event_t);

macro_rules! flags {
    (get $($name:ident: $raw:ident),*; set $($set_name:ident: $set_raw:ident),*) => {
        $(
            #[inline]
            pub fn $name(self) -> bool {
                // SAFETY: an `Event` is live.
                unsafe { ngx_event_t::$raw(self.0) != 0 }
            }
        )*
        $(
            #[inline]
            pub fn $set_name(self, value: bool) {
                // SAFETY: an `Event` is live, and Rust holds no reference to it.
                unsafe { ngx_event_t::$set_raw(self.0, value.into()) }
            }
        )*
    };
}

impl Event {
    /// # Safety
    ///
    /// `event` is live until it has fired or been cancelled, and while the handle is used.
    #[inline]
    pub unsafe fn from_raw(event: *mut ngx_event_t) -> Event {
        Event(event)
    }

    flags! {
        get is_write: write_raw, is_accept: accept_raw, instance: instance_raw,
            active: active_raw, timer_set: timer_set_raw, delayed: delayed_raw,
            posted: posted_raw, cancelable: cancelable_raw;
        set set_ready: set_ready_raw, set_complete: set_complete_raw,
            set_timedout: set_timedout_raw, set_timer_set: set_timer_set_raw,
            set_delayed: set_delayed_raw, set_pending_eof: set_pending_eof_raw,
            set_posted: set_posted_raw, set_cancelable: set_cancelable_raw
    }

    #[inline]
    pub fn address(self) -> usize {
        self.0.addr()
    }

    /// Says that input has come, in an amount not known.
    #[inline]
    pub fn set_readable(self) {
        self.set_ready(true);
        // SAFETY: an `Event` is live.
        unsafe { (*self.0).available = -1 }
    }

    /// The handler's address, 0 if there is none.
    #[inline]
    pub fn handler(self) -> usize {
        // SAFETY: an `Event` is live.
        unsafe { (*self.0).handler }.map_or(0, |handler| handler as usize)
    }

    /// Runs the handler.
    ///
    /// # Safety
    ///
    /// The handler may call back into the library, so no borrow of its state is held. It may free
    /// any event but a connection's own, so no handle to another is used afterwards.
    #[inline]
    pub unsafe fn call(self) {
        // SAFETY: an `Event` is live.
        let handler = unsafe { (*self.0).handler }.expect("an event has no handler");
        // SAFETY: a handler is written to be called with its own event.
        unsafe { handler(self.0) }
    }

    /// For debug lines only.
    #[inline]
    pub fn log(self) -> Log {
        // SAFETY: an `Event` is live. In a debug build its log, if it has one, must live as long,
        // since stock reads it there whenever the event is armed, posted or fired.
        unsafe { Log::from_raw((*self.0).log) }
    }

    /// nginx's `ngx_event_ident`. For debug lines only: nginx asks that `data` look like a
    /// connection only while those are on.
    pub fn ident(self) -> i32 {
        // SAFETY: stock nginx makes the same read wherever this is called; null is spared.
        unsafe {
            let data = (*self.0).data.cast::<ngx_connection_t>();
            if data.is_null() { -1 } else { (&raw const (*data).fd).read_unaligned() }
        }
    }

    /// The bits of the flags' word that no flag uses. nginx leaves them alone; `free` does not.
    pub fn spare_bits(self) -> u8 {
        let last = offset_of!(ngx_event_t, available) - 1;
        let flags = offset_of!(ngx_event_t, _bitfield_1);
        // SAFETY: an `Event` is live, and the byte before `available` is inside it.
        unsafe {
            let used = flags + size_of_val(&(*self.0)._bitfield_1);
            if last < used { 0 } else { self.0.cast::<u8>().add(last).read_volatile() }
        }
    }

    #[inline]
    pub fn timer(self) -> Node {
        Node(self.0.wrapping_byte_add(offset_of!(ngx_event_t, timer)).cast())
    }

    /// Starts loading the flags, the handler and the timer. The event need not be live.
    #[inline]
    pub fn prefetch(self) {
        prefetch(self.0.wrapping_byte_add(offset_of!(ngx_event_t, _bitfield_1)));
        prefetch(self.timer().0.wrapping_byte_add(offset_of!(ngx_rbtree_node_t, data)));
    }
}
