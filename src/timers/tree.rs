//! Timers in a real tree: all of them in tree form, and otherwise those armed in the past.
//!
//! Modules that walk the tree must find even the due timers in it, so these cannot be sorted
//! into lists by kind. Each kind has a bookmark instead, before which there is none of that kind.

use std::cell::Cell;
use std::iter::successors;

use super::Kind;
use crate::nginx::{ConnectionTable, Msec, Node, Rbtree, before};

pub struct Tree {
    nodes: Rbtree,
    earliest: Cell<Option<Node>>,
    /// `None` is past the end.
    bookmarks: [Cell<Option<Node>>; Kind::ALL.len()],
}

impl Tree {
    pub const fn new() -> Tree {
        Tree {
            nodes: Rbtree::new(),
            earliest: Cell::new(None),
            bookmarks: [const { Cell::new(None) }; Kind::ALL.len()],
        }
    }

    /// Makes the tree empty without touching its timers.
    pub fn reset(&'static self) {
        self.nodes.reset();
        self.places().for_each(|place| place.set(None));
    }

    #[inline(always)]
    pub fn first(&self) -> Option<Node> {
        self.earliest.get()
    }

    pub fn contains(&self, node: Node) -> bool {
        self.nodes.contains(node)
    }

    pub fn insert(&self, node: Node) {
        self.nodes.insert(node);
        for place in self.places() {
            if place.get().is_none_or(|there| before(node.key(), there.key())) {
                place.set(Some(node));
            }
        }
    }

    pub fn remove(&self, node: Node) {
        if self.places().any(|place| place.get() == Some(node)) {
            let next = self.nodes.next(node);
            self.places()
                .filter(|place| place.get() == Some(node))
                .for_each(|place| place.set(next));
        }
        self.nodes.delete(node);
    }

    /// Removes a timer that stays armed: nginx's delete would clear its key.
    pub fn take_out(&self, node: Node) {
        let key = node.key();
        self.remove(node);
        node.set_key(key);
    }

    /// The earliest timer of a kind that is due at `time`.
    ///
    /// `Timeout` stands for any kind. Its horizon is the most cautious, so that is safe, and it
    /// catches a timer that changed its kind after the new kind's bookmark had passed it.
    pub fn first_due(&self, kind: Kind, time: Msec, connections: ConnectionTable) -> Option<Node> {
        let bookmark = &self.bookmarks[kind as usize];
        loop {
            let node = bookmark.get().filter(|node| !before(time, node.key()))?;
            if kind == Kind::Timeout || Kind::in_tree(node, connections) == kind {
                return Some(node);
            }
            bookmark.set(self.nodes.next(node));
        }
    }

    /// The timers in order. The one just yielded may be removed.
    pub fn iter(&self) -> impl Iterator<Item = Node> {
        successors(self.first(), |&node| self.nodes.next(node))
    }

    fn places(&self) -> impl Iterator<Item = &Cell<Option<Node>>> {
        self.bookmarks.iter().chain([&self.earliest])
    }
}
