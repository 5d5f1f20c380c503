//! Timers that are themselves linked into lists: the wheels' lists, and a few plain lines.
//!
//! Every `unsafe` block here rests on the same two facts. A list is opened before any other use:
//! the wheel sees to that for its own, and `Lines::reset` for the rest. And the store pushes only
//! a timer that is being armed or that it has just unlinked, which nginx's rules keep live until
//! it fires or is cancelled.

use std::cell::Cell;

use super::note;
use super::wheel::{Lists, WARM_SLOTS};
use crate::nginx::{Broken, Msec, Node, NodeLists, Sentinel, Walk, before};

/// How far from each of its ends a list is warmed.
const WARM_DEPTH: usize = 16;

#[repr(C)]
pub struct Linked<const N: usize> {
    lists: NodeLists<N>,
    sentinel: Cell<Sentinel>,
    /// Whether a list was found broken, and abandoned.
    is_damaged: Cell<bool>,
}

impl<const N: usize> Linked<N> {
    pub const fn new() -> Self {
        Linked {
            lists: NodeLists::new(),
            sentinel: Cell::new(Sentinel::NONE),
            is_damaged: Cell::new(false),
        }
    }

    pub fn prepare(&self, sentinel: Sentinel) {
        self.lists.allocate();
        self.sentinel.set(sentinel);
        self.is_damaged.set(false);
    }

    pub const fn address(&self) -> *const () {
        (&raw const self.lists).cast()
    }

    #[inline]
    pub fn is_damaged(&self) -> bool {
        self.is_damaged.get()
    }

    /// The timers of an open list. It must not change while they are read.
    #[inline]
    pub fn walk(&self, list: usize, oldest_first: bool) -> Walk {
        // SAFETY: see the top of this file.
        unsafe { self.lists.iter(list, oldest_first) }
    }

    #[inline]
    fn unless_broken(&self, list: usize, end: Result<Option<Node>, Broken>) -> Option<Node> {
        end.unwrap_or_else(|Broken| {
            self.is_damaged.set(true);
            self.lists.open(list);
            None
        })
    }
}

impl<const N: usize> Lists for Linked<N> {
    type Item = Node;

    fn open(&self, list: usize) {
        self.lists.open(list);
    }

    #[inline]
    fn is_empty(&self, list: usize) -> bool {
        // SAFETY: see the top of this file.
        unsafe { self.lists.is_empty(list) }
    }

    #[inline]
    fn push_newest(&self, list: usize, node: Node) {
        // SAFETY: see the top of this file.
        unsafe { self.lists.push_newest(list, node, self.sentinel.get()) }
    }

    fn push_oldest(&self, list: usize, node: Node) {
        // SAFETY: see the top of this file.
        unsafe { self.lists.push_oldest(list, node, self.sentinel.get()) }
    }

    #[inline]
    fn oldest(&self, list: usize) -> Option<Node> {
        // SAFETY: see the top of this file.
        self.unless_broken(list, unsafe { self.lists.oldest(list, self.sentinel.get()) })
    }

    fn pop_newest(&self, list: usize) -> Option<Node> {
        // SAFETY: see the top of this file.
        let node =
            self.unless_broken(list, unsafe { self.lists.newest(list, self.sentinel.get()) })?;
        // SAFETY: it is in that list.
        unsafe { node.unlink() };
        Some(node)
    }

    fn move_all(&self, from: usize, to: usize) {
        // SAFETY: see the top of this file.
        unsafe { self.lists.move_all(from, to) }
    }

    fn time_of(&self, node: Node) -> Msec {
        note::due(node)
    }

    #[inline(never)]
    fn warm(&self, lists: impl Iterator<Item = usize>) {
        let mut walks = [None; 2 * WARM_SLOTS];
        let ends = lists.flat_map(|list| [self.walk(list, true), self.walk(list, false)]);
        let mut count = walks.iter_mut().zip(ends).map(|(walk, end)| *walk = Some(end)).count();
        for _ in 0..WARM_DEPTH {
            walks[..count].iter().flatten().for_each(Walk::prefetch);
            let mut kept = 0;
            for index in 0..count {
                let mut walk = walks[index];
                let goes_on = walk.as_mut().and_then(Walk::next).is_some();
                walks[kept] = walk;
                kept += usize::from(goes_on);
            }
            count = kept;
        }
    }
}

/// A list of timers that are already due, and wait for something other than the clock.
#[derive(Clone, Copy)]
pub enum Line {
    /// Armed with no delay. In stock's order, those armed for a time that the wheel has passed.
    Immediate,
    /// The immediate ones that are being fired, apart from any that they arm.
    Firing,
    /// Connections' timeouts that wait for a datagram listener to be read.
    ConnectionsAwaitingDatagrams,
    /// Other timeouts that do.
    OthersAwaitingDatagrams,
}

pub struct Lines {
    lists: Linked<{ Lines::ALL.len() }>,
    /// Whether a negative delay has left the immediate timers out of order.
    is_unsorted: Cell<bool>,
    may_have_any: Cell<bool>,
}

impl Lines {
    /// In the order in which timers with equal deadlines were armed.
    pub const ALL: [Line; 4] = [
        Line::ConnectionsAwaitingDatagrams,
        Line::OthersAwaitingDatagrams,
        Line::Firing,
        Line::Immediate,
    ];

    pub const fn new() -> Lines {
        Lines {
            lists: Linked::new(),
            is_unsorted: Cell::new(false),
            may_have_any: Cell::new(false),
        }
    }

    /// Makes all empty without touching their timers. It comes before any other use.
    pub fn reset(&self, sentinel: Sentinel) {
        self.lists.prepare(sentinel);
        Lines::ALL.iter().for_each(|&line| self.lists.open(line as usize));
    }

    pub const fn address(&self) -> *const () {
        self.lists.address()
    }

    #[inline]
    pub fn is_damaged(&self) -> bool {
        self.lists.is_damaged()
    }

    #[inline]
    pub fn is_empty(&self, line: Line) -> bool {
        self.lists.is_empty(line as usize)
    }

    #[inline]
    pub fn are_empty(&self) -> bool {
        if self.may_have_any.get() {
            self.may_have_any.set(!Lines::ALL.into_iter().all(|line| self.is_empty(line)));
        }
        !self.may_have_any.get()
    }

    /// A node that stock's code is arming has to go next to the head, so sorting is left for later.
    pub fn push(&self, line: Line, node: Node) {
        let newest = self.lists.walk(line as usize, false).next();
        if matches!(line, Line::Immediate)
            && newest.is_some_and(|newest| before(node.key(), newest.key()))
        {
            self.is_unsorted.set(true);
        }
        self.may_have_any.set(true);
        self.lists.push_newest(line as usize, node);
    }

    #[inline]
    pub fn first(&self, line: Line) -> Option<Node> {
        self.sort();
        self.lists.oldest(line as usize)
    }

    /// Makes the immediate timers the firing ones, unless some of those are left.
    pub fn begin_firing(&self) {
        if self.is_empty(Line::Firing) {
            self.sort();
            self.lists.move_all(Line::Immediate as usize, Line::Firing as usize);
        }
    }

    pub fn walk(&self, line: Line) -> Walk {
        self.lists.walk(line as usize, true)
    }

    #[inline]
    fn sort(&self) {
        if self.is_unsorted.take() {
            let mut nodes: Vec<Node> = self.walk(Line::Immediate).collect();
            let base = nodes.first().map_or(0, |node| node.key());
            nodes.sort_by_key(|node| node.key().wrapping_sub(base) as isize);
            self.lists.open(Line::Immediate as usize);
            nodes
                .into_iter()
                .for_each(|node| self.lists.push_newest(Line::Immediate as usize, node));
        }
    }
}
