//! What a timer could be waiting for, which decides how early it may fire.

use crate::nginx::{ConnectionTable, Event, Node};

/// The values of `timer.data` that mark a timer. They are unlikely leftovers in unzeroed memory.
pub const MARK_PACING: u8 = 0xE1;
pub const MARK_TIMEOUT: u8 = 0xE2;
/// Set beside the mark on a timer in the tree that was armed with no delay.
const NO_DELAY: u8 = 0x04;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Waits for no input.
    Pacing,
    /// May be waiting for a reply.
    Unmarked,
    /// May be waiting for any input.
    Timeout,
    /// Of any kind, but armed with no delay, so it gave no input time to come.
    Immediate,
}

impl Kind {
    pub const ALL: [Kind; 4] = [Kind::Pacing, Kind::Unmarked, Kind::Timeout, Kind::Immediate];

    /// The kind by the event's flags, mark and address. Never `Immediate`.
    #[inline(always)]
    pub fn of(event: Event, connections: ConnectionTable) -> Kind {
        let mark = event.timer().data() & !NO_DELAY;
        if event.delayed() || mark == MARK_PACING {
            Kind::Pacing
        } else if mark == MARK_TIMEOUT || connections.owns(event) {
            Kind::Timeout
        } else {
            Kind::Unmarked
        }
    }

    /// The kind of a timer in the tree, where no list says that it is immediate.
    pub fn in_tree(node: Node, connections: ConnectionTable) -> Kind {
        if is_immediate(node) { Kind::Immediate } else { Kind::of(node.event(), connections) }
    }
}

pub fn is_immediate(node: Node) -> bool {
    node.data() & NO_DELAY != 0
}

pub fn set_immediate(node: Node, immediate: bool) {
    node.set_data(node.data() & !NO_DELAY | if immediate { NO_DELAY } else { 0 });
}

pub fn set_mark(node: Node, mark: u8) {
    node.set_data(node.data() & NO_DELAY | mark);
}
