//! `ngx_event_t`, and the tree node inside it.

use std::mem::offset_of;
use std::ptr::null_mut;

use super::log::{CORE, Log, debug};
use super::sys::{ngx_connection_t, ngx_event_t, ngx_queue_t, ngx_rbtree_node_t};
use super::{ClientNumber, Link, Msec, prefetch};

/// An event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Event(pub(super) *mut ngx_event_t);

macro_rules! flags {
    (get $($name:ident: $raw:ident),*; set $($set_name:ident: $set_raw:ident),*) => {
        $(
            #[inline(always)]
            pub fn $name(self) -> bool {
                // SAFETY: an `Event` is live.
                unsafe { ngx_event_t::$raw(self.0) != 0 }
            }
        )*
        $(
            #[inline(always)]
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
    #[inline(always)]
    pub unsafe fn from_raw(event: *mut ngx_event_t) -> Event {
        Event(event)
    }

    flags! {
        get is_write: write_raw, is_accept: accept_raw, instance: instance_raw,
            active: active_raw, ready: ready_raw, timer_set: timer_set_raw, delayed: delayed_raw,
            posted: posted_raw, cancelable: cancelable_raw;
        set set_ready: set_ready_raw, set_complete: set_complete_raw,
            set_timedout: set_timedout_raw, set_timer_set: set_timer_set_raw,
            set_delayed: set_delayed_raw, set_pending_eof: set_pending_eof_raw,
            set_posted: set_posted_raw
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        self.0.addr()
    }

    /// Says that input has come, in an amount not known.
    #[inline(always)]
    pub fn set_readable(self) {
        self.set_ready(true);
        // SAFETY: an `Event` is live.
        unsafe { (*self.0).available = -1 }
    }

    /// The handler's address, 0 if there is none.
    #[inline(always)]
    pub fn handler(self) -> usize {
        // SAFETY: an `Event` is live.
        unsafe { (*self.0).handler }.map_or(0, |handler| handler as usize)
    }

    /// Runs the handler, which may free this event and call back into the library.
    #[inline(always)]
    pub fn call(self) {
        // SAFETY: an `Event` is live.
        let handler = unsafe { (*self.0).handler }.expect("an event has no handler");
        // SAFETY: a handler is written to be called with its own event, and the library holds no
        // exclusive reference to anything that a handler can reach.
        unsafe { handler(self.0) }
    }

    /// For debug lines only.
    #[inline(always)]
    pub fn log(self) -> Log {
        // SAFETY: an `Event` is live. In a debug build its log, if it has one, must live as long,
        // since stock reads it there whenever the event is armed, posted or fired.
        unsafe { Log::from_raw((*self.0).log) }
    }

    #[inline(always)]
    pub fn client_number(self) -> ClientNumber {
        // SAFETY: an `Event` is live.
        ClientNumber::of(unsafe { (*self.0).log })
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

    #[inline(always)]
    pub fn timer(self) -> Node {
        Node(self.0.wrapping_byte_add(offset_of!(ngx_event_t, timer)).cast())
    }

    /// The event that an element of a posted queue is part of.
    #[inline(always)]
    pub fn from_posted(link: Link) -> Event {
        Event(link.0.wrapping_byte_sub(offset_of!(ngx_event_t, queue)).cast())
    }

    /// nginx's `ngx_delete_posted_event`.
    #[inline(always)]
    pub fn unpost(self) {
        let link = self.posted_link();
        self.set_posted(false);
        link.unlink();
        if super::DEBUG {
            link.clear();
        }
        debug!(CORE, self.log(), "delete posted event {:016X}", self.address());
    }

    /// nginx's `ngx_post_event`.
    pub fn post(self, queue: super::Queue) {
        if self.posted() {
            debug!(CORE, self.log(), "update posted event {:016X}", self.address());
        } else {
            self.set_posted(true);
            queue.push_back(self.posted_link());
            debug!(CORE, self.log(), "post event {:016X}", self.address());
        }
    }

    #[inline(always)]
    fn posted_link(self) -> Link {
        Link(self.0.wrapping_byte_add(offset_of!(ngx_event_t, queue)).cast())
    }

    /// Starts loading the flags, the handler and the timer. The event need not be live.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch(self.0.wrapping_byte_add(offset_of!(ngx_event_t, _bitfield_1)));
        prefetch(self.timer().0.wrapping_byte_add(offset_of!(ngx_rbtree_node_t, data)));
    }
}

/// An event's `timer`. Outside a tree, its `left` and `right` are the links of a list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Node(pub(super) *mut ngx_rbtree_node_t);

const LINKS: usize = offset_of!(ngx_rbtree_node_t, left);
const _: () = assert!(offset_of!(ngx_queue_t, prev) == 0);
const _: () =
    assert!(offset_of!(ngx_rbtree_node_t, right) == LINKS + offset_of!(ngx_queue_t, next));

macro_rules! fields {
    ($($field:ident, $set:ident: $type:ty;)*) => {$(
        #[inline(always)]
        pub fn $field(self) -> $type {
            // SAFETY: a `Node` is live.
            unsafe { (*self.0).$field }
        }

        #[inline(always)]
        pub fn $set(self, value: $type) {
            // SAFETY: a `Node` is live, and Rust holds no reference to it.
            unsafe { (*self.0).$field = value }
        }
    )*};
}

impl Node {
    /// # Safety
    ///
    /// `node` is the `timer` of an event that is live as [`Event::from_raw`] asks.
    #[inline(always)]
    pub unsafe fn from_raw(node: *mut ngx_rbtree_node_t) -> Node {
        Node(node)
    }

    fields! {
        key, set_key: Msec;
        data, set_data: u8;
    }

    #[inline(always)]
    pub fn event(self) -> Event {
        Event(self.0.wrapping_byte_sub(offset_of!(ngx_event_t, timer)).cast())
    }

    #[inline(always)]
    pub fn link(self) -> Link {
        Link(self.0.wrapping_byte_add(LINKS).cast())
    }

    /// The node that an element of a timer list is part of.
    #[inline(always)]
    pub fn from_link(link: Link) -> Node {
        Node(link.0.wrapping_byte_sub(LINKS).cast())
    }

    /// False for a node that was never armed, has fired or was cancelled.
    #[inline(always)]
    pub fn has_links(self) -> bool {
        !self.link().prev().0.is_null()
    }

    /// The parent of a node in a tree. Meaningless for the root.
    pub(super) fn parent(self) -> *mut ngx_rbtree_node_t {
        // SAFETY: a `Node` is live.
        unsafe { (*self.0).parent }
    }

    /// Leaves the node with no key, as nginx's `ngx_rbtree_delete` does, and with no links.
    #[inline(always)]
    pub fn clear(self) {
        self.set_key(0);
        // SAFETY: a `Node` is live, and Rust holds no reference to it.
        unsafe { (*self.0).left = null_mut() }
    }
}
