//! Queues of posted events.

use std::mem::offset_of;
use std::ptr::null_mut;

use super::Event;
use super::log::{CORE, debug};
use super::sys::{ngx_event_t, ngx_queue_t};

/// A queue, by its head. An event stays live while it is posted, as nginx requires.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Queue(*mut ngx_queue_t);

impl Queue {
    /// # Safety
    ///
    /// `head` is an initialised queue of events that outlives the handle.
    #[inline]
    pub unsafe fn from_raw(head: *mut ngx_queue_t) -> Queue {
        Queue(head)
    }

    /// A new queue. Events point at its head, so that is never freed.
    pub fn leak_new() -> Queue {
        let queue =
            Queue(Box::into_raw(Box::new(ngx_queue_t { prev: null_mut(), next: null_mut() })));
        // SAFETY: the head is live.
        unsafe { join(queue.0, queue.0) };
        queue
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.front().is_none()
    }

    #[inline]
    pub fn front(self) -> Option<Event> {
        // SAFETY: a `Queue` is live.
        self.event_at(unsafe { (*self.0).next })
    }

    pub fn back(self) -> Option<Event> {
        // SAFETY: a `Queue` is live.
        self.event_at(unsafe { (*self.0).prev })
    }

    /// Takes the first event off, as nginx's `ngx_delete_posted_event` does.
    #[inline]
    pub fn pop(self) -> Option<Event> {
        let event = self.front()?;
        let link = link_of(event);
        event.set_posted(false);
        // SAFETY: the event is in this queue, whose links are all live.
        unsafe {
            join(self.0, (*link).next);
            if super::DEBUG {
                *link = ngx_queue_t { prev: null_mut(), next: null_mut() };
            }
        }
        debug!(CORE, event.log(), "delete posted event {:016X}", event.address());
        Some(event)
    }

    /// nginx's `ngx_post_event`.
    pub fn post(self, event: Event) {
        if event.posted() {
            debug!(CORE, event.log(), "update posted event {:016X}", event.address());
            return;
        }
        event.set_posted(true);
        // SAFETY: the queue's links are live, and so is an `Event`.
        unsafe {
            join((*self.0).prev, link_of(event));
            join(link_of(event), self.0);
        }
        debug!(CORE, event.log(), "post event {:016X}", event.address());
    }

    /// Moves every event of `other` to the end of this queue.
    pub fn append(self, other: Queue) {
        if !other.is_empty() && other != self {
            // SAFETY: the links of both queues are live.
            unsafe {
                join((*self.0).prev, (*other.0).next);
                join((*other.0).prev, self.0);
                join(other.0, other.0);
            }
        }
    }

    /// Shows each event to `visit`, which must neither post nor unpost any.
    pub fn for_each(self, mut visit: impl FnMut(Event)) {
        let mut next = self.front();
        while let Some(event) = next {
            visit(event);
            // SAFETY: the event is still in this queue, and so is live.
            next = self.event_at(unsafe { (*link_of(event)).next });
        }
    }

    #[inline]
    fn event_at(self, link: *mut ngx_queue_t) -> Option<Event> {
        (link != self.0)
            .then(|| Event(link.wrapping_byte_sub(offset_of!(ngx_event_t, queue)).cast()))
    }
}

#[inline]
fn link_of(event: Event) -> *mut ngx_queue_t {
    event.0.wrapping_byte_add(offset_of!(ngx_event_t, queue)).cast()
}

/// # Safety
///
/// Both are live.
#[inline]
unsafe fn join(prev: *mut ngx_queue_t, next: *mut ngx_queue_t) {
    // SAFETY: the caller's promise. Rust holds no reference to either.
    unsafe {
        (*prev).next = next;
        (*next).prev = prev;
    }
}
