//! Lists of timers that nginx's own tree code can take a timer out of.
//!
//! For a red node whose `left` is the sentinel, `ngx_rbtree_delete` joins the node's `parent` to
//! its `right` and does nothing else. That is the unlink of a doubly linked list. And
//! `ngx_rbtree_insert` leaves a node alone if its parent is black. So a list here is a ring of red
//! nodes with a black head, and a new node goes just below the head:
//!
//! ```text
//! head --right--> newest --right--> ... --right--> oldest --right--> head
//! ```

use std::cell::Cell;
use std::mem::offset_of;
use std::ptr::null_mut;

use super::Node;
use super::sys::ngx_rbtree_node_t;

type Raw = *mut ngx_rbtree_node_t;

/// Heads overlap, since nginx uses only a head's `right` and `parent`, and compares its `left`
/// and `color`. Those two fall on the word between two heads, which stays zero: null, and black.
const STRIDE: usize = size_of::<ngx_rbtree_node_t>() - offset_of!(ngx_rbtree_node_t, right);
const _: () =
    assert!(offset_of!(ngx_rbtree_node_t, left) + STRIDE == offset_of!(ngx_rbtree_node_t, color));

/// `N` lists, numbered from 0. A head takes memory only once its list has been opened.
#[repr(C)]
pub struct NodeLists<const N: usize> {
    /// These two fields are what `ngx_evcore_timer_lists` shows to a debugger.
    heads: Cell<Raw>,
    count: usize,
}

/// A list's links do not lead back to it, so an event in it was overwritten while armed.
pub struct Broken;

impl<const N: usize> NodeLists<N> {
    pub const fn new() -> NodeLists<N> {
        NodeLists { heads: Cell::new(null_mut()), count: N }
    }

    /// Allocates the heads, once. Timers point at them, so they are never freed.
    pub fn allocate(&self) {
        if self.heads.get().is_null() {
            let words = (N * STRIDE + size_of::<ngx_rbtree_node_t>()) / size_of::<usize>();
            self.heads.set(Vec::leak(vec![0usize; words]).as_mut_ptr().cast());
        }
    }

    /// Makes a list empty, without touching any timer that was in it.
    pub fn open(&self, list: usize) {
        assert!(!self.heads.get().is_null());
        // SAFETY: the head is inside the allocation.
        unsafe { join(self.head(list), self.head(list)) }
    }

    /// # Safety
    ///
    /// The list has been opened, and the node is in no list and no tree. It stays live until it
    /// is unlinked.
    #[inline]
    pub unsafe fn push_newest(&self, list: usize, node: Node, sentinel: Sentinel) {
        let head = self.head(list);
        // SAFETY: an open list is a ring of live nodes.
        unsafe {
            join(node.0, (*head).right);
            join(head, node.0);
            (*node.0).left = sentinel.0;
        }
    }

    /// # Safety
    ///
    /// As for [`NodeLists::push_newest`].
    pub unsafe fn push_oldest(&self, list: usize, node: Node, sentinel: Sentinel) {
        let head = self.head(list);
        // SAFETY: an open list is a ring of live nodes.
        unsafe {
            join((*head).parent, node.0);
            join(node.0, head);
            (*node.0).left = sentinel.0;
        }
    }

    /// Moves all timers of `from` to `to`, in place of any that were there.
    ///
    /// # Safety
    ///
    /// `from` has been opened.
    pub unsafe fn move_all(&self, from: usize, to: usize) {
        self.open(to);
        let (old, new) = (self.head(from), self.head(to));
        // SAFETY: an open list is a ring of live nodes.
        unsafe {
            if (*old).right != old {
                join(new, (*old).right);
                join((*old).parent, new);
            }
        }
        self.open(from);
    }

    /// # Safety
    ///
    /// The list has been opened.
    #[inline]
    pub unsafe fn is_empty(&self, list: usize) -> bool {
        // SAFETY: the head is inside the allocation.
        unsafe { (*self.head(list)).right == self.head(list) }
    }

    /// # Safety
    ///
    /// The list has been opened.
    #[inline]
    pub unsafe fn oldest(&self, list: usize, sentinel: Sentinel) -> Result<Option<Node>, Broken> {
        let head = self.head(list);
        // SAFETY: the caller's promise.
        unsafe { checked(head, (*head).parent, sentinel, |node| (*node).right) }
    }

    /// # Safety
    ///
    /// The list has been opened.
    #[inline]
    pub unsafe fn newest(&self, list: usize, sentinel: Sentinel) -> Result<Option<Node>, Broken> {
        let head = self.head(list);
        // SAFETY: the caller's promise.
        unsafe { checked(head, (*head).right, sentinel, |node| (*node).parent) }
    }

    /// The timers from the oldest or from the newest, up to any that is not properly linked.
    ///
    /// # Safety
    ///
    /// The list has been opened, and does not change while the iterator is used.
    #[inline]
    pub unsafe fn iter(&self, list: usize, oldest_first: bool) -> Walk {
        Walk { head: self.head(list), last: self.head(list), oldest_first }
    }

    #[inline]
    fn head(&self, list: usize) -> Raw {
        assert!(list < N);
        self.heads.get().wrapping_byte_add(list * STRIDE)
    }
}

/// An iterator over one list.
#[derive(Clone, Copy)]
pub struct Walk {
    head: Raw,
    last: Raw,
    oldest_first: bool,
}

impl Walk {
    /// Starts loading the event that `next` will read.
    #[inline]
    pub fn prefetch(&self) {
        Node(self.ahead(self.last, self.oldest_first)).event().prefetch();
    }

    #[inline]
    fn ahead(&self, node: Raw, towards_newest: bool) -> Raw {
        // SAFETY: `NodeLists::iter` was promised a ring of live nodes.
        unsafe { if towards_newest { (*node).parent } else { (*node).right } }
    }
}

impl Iterator for Walk {
    type Item = Node;

    #[inline]
    fn next(&mut self) -> Option<Node> {
        let node = self.ahead(self.last, self.oldest_first);
        let is_linked = node != self.head
            && !node.is_null()
            && self.ahead(node, !self.oldest_first) == self.last;
        is_linked.then(|| {
            self.last = node;
            Node(node)
        })
    }
}

/// The sentinel of nginx's timer tree. Lists only store and compare it.
#[derive(Clone, Copy)]
pub struct Sentinel(pub(super) Raw);

impl Sentinel {
    pub const NONE: Sentinel = Sentinel(null_mut());

    pub fn address(self) -> usize {
        self.0.addr()
    }
}

impl Node {
    /// Takes the node out of its list.
    ///
    /// # Safety
    ///
    /// It is in one.
    #[inline]
    pub unsafe fn unlink(self) {
        // SAFETY: a listed node's neighbours are live.
        unsafe { join((*self.0).parent, (*self.0).right) }
    }

    /// Starts loading the timer that was listed just after this one.
    #[inline]
    pub fn prefetch_newer(self) {
        // SAFETY: a `Node` is live. Its parent is not followed.
        Node(unsafe { (*self.0).parent }).event().prefetch();
    }
}

/// # Safety
///
/// Both are live.
#[inline]
unsafe fn join(parent: Raw, child: Raw) {
    // SAFETY: the caller's promise. Rust holds no reference to either.
    unsafe {
        (*parent).right = child;
        (*child).parent = parent;
    }
}

/// An end of a list, which must point back at the head.
///
/// # Safety
///
/// `end` is the head or a node of its ring.
#[inline]
unsafe fn checked(
    head: Raw,
    end: Raw,
    sentinel: Sentinel,
    towards_head: impl Fn(Raw) -> Raw,
) -> Result<Option<Node>, Broken> {
    if end == head {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let is_whole =
        !end.is_null() && unsafe { (*end).left } == sentinel.0 && towards_head(end) == head;
    if is_whole { Ok(Some(Node(end))) } else { Err(Broken) }
}
