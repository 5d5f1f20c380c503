//! nginx's circular doubly linked list, which serves both the posted queues and the wheel's slots.

use std::cell::UnsafeCell;
use std::ptr::null_mut;

use super::sys::ngx_queue_t;

/// A pair of links, in an element or in a list's head.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Link(pub(super) *mut ngx_queue_t);

impl Link {
    #[inline(always)]
    pub fn next(self) -> Link {
        // SAFETY: a `Link` points at live links; those of a listed element are live too.
        Link(unsafe { (*self.0).next })
    }

    #[inline(always)]
    pub fn prev(self) -> Link {
        // SAFETY: as in `next`.
        Link(unsafe { (*self.0).prev })
    }

    #[inline(always)]
    fn join(self, next: Link) {
        // SAFETY: both are live, and Rust holds no reference to either.
        unsafe {
            (*self.0).next = next.0;
            (*next.0).prev = self.0;
        }
    }

    /// Takes the element out of the list that it is in.
    #[inline(always)]
    pub fn unlink(self) {
        self.prev().join(self.next());
    }

    #[inline(always)]
    pub fn clear(self) {
        // SAFETY: a `Link` points at live links.
        unsafe { *self.0 = ngx_queue_t { prev: null_mut(), next: null_mut() } }
    }
}

/// A list, by its head.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Queue(Link);

impl Queue {
    /// # Safety
    ///
    /// `head` is an initialised queue that outlives the handle.
    pub unsafe fn from_raw(head: *mut ngx_queue_t) -> Queue {
        Queue(Link(head))
    }

    #[inline(always)]
    pub fn head(self) -> Link {
        self.0
    }

    /// Makes the list empty without touching its elements.
    pub fn reset(self) {
        self.0.join(self.0);
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.next() == self.0
    }

    #[inline(always)]
    pub fn front(self) -> Option<Link> {
        Some(self.0.next()).filter(|&link| link != self.0)
    }

    #[inline(always)]
    pub fn back(self) -> Option<Link> {
        Some(self.0.prev()).filter(|&link| link != self.0)
    }

    #[inline(always)]
    pub fn push_back(self, link: Link) {
        self.0.prev().join(link);
        link.join(self.0);
    }

    #[inline(always)]
    pub fn push_front(self, link: Link) {
        link.join(self.0.next());
        self.0.join(link);
    }

    /// Moves every element of `other` to the end of this list.
    pub fn append(self, other: Queue) {
        if let (Some(first), Some(last)) = (other.front(), other.back()) {
            self.0.prev().join(first);
            last.join(self.0);
            other.reset();
        }
    }

    /// The elements in order. The one just yielded may be unlinked; no other may.
    pub fn iter(self) -> impl Iterator<Item = Link> {
        let mut next = self.0.next();
        std::iter::from_fn(move || {
            let link = Some(next).filter(|&link| link != self.0)?;
            next = link.next();
            Some(link)
        })
    }
}

/// The head of one of the library's own lists. It must be [`Queue::reset`] before other use.
#[repr(transparent)]
pub struct QueueHead(UnsafeCell<ngx_queue_t>);

impl QueueHead {
    pub const fn new() -> QueueHead {
        QueueHead(UnsafeCell::new(ngx_queue_t { prev: null_mut(), next: null_mut() }))
    }

    /// Elements point at their head, so only a head that never moves has a handle.
    #[inline(always)]
    pub fn queue(&'static self) -> Queue {
        Queue(Link(self.0.get()))
    }
}
