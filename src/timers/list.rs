//! Reading the ends of a timer list.
//!
//! Under `--with-debug` an element that no longer points back at its list is not followed: the
//! list is abandoned, and the store rebuilds itself from its [`super::ledger`].

use std::cell::Cell;

use crate::nginx::{DEBUG, Global, Link, Node, Queue};

static DAMAGED: Global<Cell<bool>> = Global(Cell::new(false));

/// Whether a list was abandoned since the last call.
#[inline(always)]
pub fn take_damage() -> bool {
    DEBUG && DAMAGED.take()
}

#[inline(always)]
pub fn front(list: Queue) -> Option<Node> {
    checked(list, list.front()?, Link::prev)
}

#[inline(always)]
pub fn back(list: Queue) -> Option<Node> {
    checked(list, list.back()?, Link::next)
}

/// Whether both neighbours of a listed element point at it.
#[inline(always)]
pub fn is_intact(link: Link) -> bool {
    link.prev().next() == link && link.next().prev() == link
}

#[inline(always)]
fn checked(list: Queue, link: Link, towards_head: fn(Link) -> Link) -> Option<Node> {
    if DEBUG && (towards_head(link) != list.head() || !is_intact(link)) {
        list.reset();
        DAMAGED.set(true);
        return None;
    }
    Some(Node::from_link(link))
}
