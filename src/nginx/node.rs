//! An event's `timer`: a tree node, which the store also uses as an element of a list.

use std::mem::offset_of;
use std::ptr::null_mut;

use super::sys::{ngx_event_t, ngx_rbtree_node_t};
use super::{Event, Msec};

/// The last eight bytes of a node: nginx's `color` and `data`, and six bytes of padding. nginx
/// zeroes the padding with the event and otherwise leaves it alone, so the store keeps its note
/// on the timer there, where reading it costs no cache miss.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Tail {
    pub color: u8,
    pub data: u8,
    pub flags: u16,
    pub word: u32,
}

pub const RED: u8 = 1;

const TAIL: usize = offset_of!(ngx_rbtree_node_t, color);
const _: () = assert!(TAIL % 8 == 0 && offset_of!(ngx_rbtree_node_t, data) == TAIL + 1);
const _: () = assert!(size_of::<ngx_rbtree_node_t>() == TAIL + size_of::<Tail>());

impl Tail {
    /// All but `word`, to be compared at once.
    #[inline]
    pub const fn tag(self) -> u32 {
        let [low, high] = self.flags.to_ne_bytes();
        u32::from_ne_bytes([self.color, self.data, low, high])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Node(pub(super) *mut ngx_rbtree_node_t);

impl Node {
    /// # Safety
    ///
    /// `node` is the `timer` of an event that is live as [`Event::from_raw`] asks.
    #[inline]
    pub unsafe fn from_raw(node: *mut ngx_rbtree_node_t) -> Node {
        Node(node)
    }

    #[inline]
    pub fn event(self) -> Event {
        Event(self.0.wrapping_byte_sub(offset_of!(ngx_event_t, timer)).cast())
    }

    /// The deadline. nginx sets it to 0 when the timer fires or is cancelled.
    #[inline]
    pub fn key(self) -> Msec {
        // SAFETY: a `Node` is live.
        unsafe { (*self.0).key }
    }

    #[inline]
    pub fn set_key(self, key: Msec) {
        // SAFETY: a `Node` is live, and Rust holds no reference to it.
        unsafe { (*self.0).key = key }
    }

    #[inline]
    pub fn tail(self) -> Tail {
        // SAFETY: a `Node` is live, and the assertions above place an aligned `Tail` inside it.
        unsafe { *self.0.byte_add(TAIL).cast() }
    }

    /// `tail().tag()`, in one load.
    #[inline]
    pub fn tag(self) -> u32 {
        // SAFETY: as in `tail`.
        unsafe { *self.0.byte_add(TAIL).cast() }
    }

    #[inline]
    pub fn set_tail(self, tail: Tail) {
        // SAFETY: as in `tail`, and Rust holds no reference to the node.
        unsafe { *self.0.byte_add(TAIL).cast() = tail }
    }

    /// The address in `left`: the sentinel's in a list, and 0 once the timer is over.
    #[inline]
    pub fn left(self) -> usize {
        // SAFETY: a `Node` is live.
        unsafe { (*self.0).left }.addr()
    }

    /// Leaves a node that is in no list or tree as nginx's `ngx_rbtree_delete` does.
    #[inline]
    pub fn clear(self) {
        self.set_key(0);
        self.forget_links();
    }

    /// Says that the node is in no list or tree.
    #[inline]
    pub fn forget_links(self) {
        // SAFETY: a `Node` is live, and Rust holds no reference to it.
        unsafe { (*self.0).left = null_mut() }
    }
}
