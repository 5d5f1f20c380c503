//! What the store notes on each armed timer, and the mark that a module may put beside it.

use crate::nginx::{Msec, Node, RED, Tail};

/// A module's word on what its timer is. The values, kept in `timer.data`, are unlikely leftovers
/// in memory that was not zeroed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    None = 0,
    Pacing = 0xE1,
    Timeout = 0xE2,
}

pub fn set_mark(node: Node, mark: Mark) {
    node.set_tail(Tail { data: mark as u8, ..node.tail() });
}

#[inline]
pub fn has_mark(node: Node, mark: Mark) -> bool {
    node.tail().data == mark as u8
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Waits for input. `span` is its delay.
    Timeout,
    /// Waits for nothing. `span` is its delay.
    Tick,
    /// A connection's timeout that has a stand-in. `span` is its grace.
    StandIn,
    /// Any other timeout that has been given grace, which `span` is.
    Extended,
}

/// Six bytes. A zeroed event's is that of a plain timeout.
#[derive(Clone, Copy)]
pub struct Note {
    pub kind: Kind,
    /// How many times running it has repeated, up to [`Note::MAX_REPEATS`].
    pub repeats: u8,
    /// Whether a datagram could be its answer.
    pub is_for_datagram: bool,
    /// Milliseconds, up to [`Note::MAX_SPAN`].
    pub span: u16,
    /// For a stand-in, the low bits of the time at which that is filed. For a timer that repeats
    /// with no delay, how often it has. Otherwise the session that armed it.
    pub word: u32,
}

const KIND_MASK: u16 = 3;
const REPEATS_SHIFT: u32 = 2;
const DATAGRAM_SHIFT: u32 = 4;
const SPAN_SHIFT: u32 = 6;

impl Note {
    pub const MAX_REPEATS: u8 = 3;
    pub const MAX_SPAN: u16 = u16::MAX >> SPAN_SHIFT;

    pub const fn stand_in(filed: Msec) -> Note {
        Note {
            kind: Kind::StandIn,
            repeats: 0,
            is_for_datagram: false,
            span: 0,
            word: filed as u32,
        }
    }

    #[inline]
    pub fn of(node: Node) -> Note {
        let Tail { flags, word, .. } = node.tail();
        Note {
            kind: match flags & KIND_MASK {
                0 => Kind::Timeout,
                1 => Kind::Tick,
                2 => Kind::StandIn,
                _ => Kind::Extended,
            },
            repeats: (flags >> REPEATS_SHIFT) as u8 & Note::MAX_REPEATS,
            is_for_datagram: flags >> DATAGRAM_SHIFT & 1 != 0,
            span: flags >> SPAN_SHIFT,
            word,
        }
    }

    /// As it stands in a red, unmarked node.
    #[inline]
    pub const fn tail(self) -> Tail {
        let flags = self.kind as u16
            | (self.repeats as u16) << REPEATS_SHIFT
            | (self.is_for_datagram as u16) << DATAGRAM_SHIFT
            | self.span << SPAN_SHIFT;
        Tail { color: RED, data: Mark::None as u8, flags, word: self.word }
    }

    /// For a node that is in no tree: it also turns red, as a list's elements are.
    #[inline]
    pub fn write(self, node: Node) {
        node.set_tail(Tail { data: node.tail().data, ..self.tail() });
    }

    /// For a node that stays where it is.
    pub fn update(self, node: Node) {
        let Tail { flags, word, .. } = self.tail();
        node.set_tail(Tail { flags, word, ..node.tail() });
    }
}

/// When an armed timer is due: at its key, and after any grace.
#[inline]
pub fn due(node: Node) -> Msec {
    let note = Note::of(node);
    let has_grace = matches!(note.kind, Kind::StandIn | Kind::Extended);
    node.key().wrapping_add(if has_grace { note.span.into() } else { 0 })
}

/// For an event whose stand-in is no longer filed. The timer keeps its key and its grace.
#[inline]
pub fn part_from_stand_in(node: Node) {
    Note { kind: Kind::Extended, word: 0, ..Note::of(node) }.write(node);
    node.forget_links();
}
