//! The timer store: where armed timers wait. Nothing here calls a handler.
//!
//! A timer is armed by one of two routes. Code built against our header calls [`Timers::arm`].
//! Code with stock's inlines compiled in, which is all of an unpatched nginx, sets the key itself
//! and reaches [`Timers::insert`] through the tree's `insert` function. Either way the timer then
//! waits in one of these places:
//!
//! | Timer | Waits |
//! |---|---|
//! | A connection's timeout | In no list. Its *stand-in* is in a wheel; see [`stand_ins`] |
//! | A tick | In the wheel of ticks |
//! | One with no delay | In a list that the worker empties after each event |
//! | Any other | In the wheel of timeouts |
//! | Any, in *tree form* | In nginx's own tree, for modules that walk it |
//!
//! An unpatched nginx cancels timers without telling the store. Its tree code unlinks a listed
//! timer just as we would, and zeroes the key, which is how a stand-in knows. So the store never
//! relies on seeing a cancel.
//!
//! - [`arming`] and [`filing`]: arming and cancelling.
//! - [`journal`]: how a timer runs its whole delay, though arming seldom reads a clock.
//! - [`expiry`] and [`waking`]: taking what is due, and finding what will be.
//! - [`form`]: starting, and the move to tree form.
//! - [`ledger`] and [`mistakes`]: what modules get wrong.

mod arming;
mod bitmap;
mod expiry;
mod filing;
mod form;
mod journal;
mod ledger;
mod lists;
mod mistakes;
mod note;
mod stand_ins;
mod waking;
mod wheel;

use std::cell::{Cell, RefCell};

pub use arming::{Origin, extend};
pub use expiry::{Due, Horizons};
pub use note::{Mark, set_mark};

use crate::nginx::{ConnectionTable, Msec, Pool, Tree};
use journal::Journal;
use ledger::Ledger;
use lists::{Lines, Linked};
use mistakes::Mistakes;
use stand_ins::StandIns;
use wheel::{Wheel, lists_for};

/// The near level of the timeouts' wheels: 131 s, so that nginx's 60 s and 75 s never move.
const LONG: usize = 1 << 17;
/// That of the ticks' wheel, most of which are under a second.
const SHORT: usize = 1 << 12;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Uninitialised,
    Wheel,
    Tree,
}

/// What arming and cancelling read comes first, to share cache lines.
#[repr(C)]
pub struct Timers {
    /// The connections whose timeouts have stand-ins: none in tree form, or in stock's order.
    with_stand_ins: Cell<ConnectionTable>,
    /// What `left` is in a listed timer; or 1, which no `left` is, while each cancel needs care.
    listed_left: Cell<usize>,
    /// While this is not 0, arming a listed timer takes the careful path.
    careful_armings: Cell<u32>,
    /// What `careful_armings` is as a handler begins.
    careful_per_handler: Cell<u32>,
    /// Whether stock's inline code, with its lazy rule, has armed a connection's timeout.
    has_lazy_callers: Cell<bool>,
    /// The pool whose cleanup handlers are running.
    dying: Cell<Option<Pool>>,
    origin: Cell<Origin>,
    /// The timer whose handler is running.
    expiring: Cell<Option<arming::Expiring>>,
    counts: Counts,
    journal: Journal,

    form: Cell<Form>,
    /// All of the worker's connections; none in stock's order, where their timers are like any.
    connections: Cell<ConnectionTable>,
    /// Whether prompt scheduling is calling the handlers, so that the true clock may be read.
    is_scheduled: Cell<bool>,
    /// Whether a second `init` left timers that look armed. Only the tree can tell those apart.
    has_orphans: Cell<bool>,
    /// In tree form, whether a timer with no delay waits, and whether one waits for datagrams.
    has_immediate_in_tree: Cell<bool>,
    awaits_datagrams_in_tree: Cell<bool>,
    last_upkeep: Cell<Msec>,
    tree: Tree,
    lines: Lines,
    timeouts: Wheel<Linked<{ lists_for(LONG) }>, LONG>,
    ticks: Wheel<Linked<{ lists_for(SHORT) }>, SHORT>,
    stand_ins: Wheel<StandIns, LONG>,
    ledger: RefCell<Option<Ledger>>,
    mistakes: Mistakes,
}

/// Separate counters keep arming and cancelling from waiting for each other.
struct Counts {
    stand_ins_armed: Cell<u64>,
    others_armed: Cell<u64>,
    gone: Cell<u64>,
}

impl Timers {
    pub const fn new() -> Timers {
        Timers {
            with_stand_ins: Cell::new(ConnectionTable::EMPTY),
            listed_left: Cell::new(1),
            careful_armings: Cell::new(u32::MAX),
            careful_per_handler: Cell::new(u32::MAX),
            has_lazy_callers: Cell::new(false),
            dying: Cell::new(None),
            origin: Cell::new(Origin::NOBODY),
            expiring: Cell::new(None),
            counts: Counts {
                stand_ins_armed: Cell::new(0),
                others_armed: Cell::new(0),
                gone: Cell::new(0),
            },
            journal: Journal::new(),
            form: Cell::new(Form::Uninitialised),
            connections: Cell::new(ConnectionTable::EMPTY),
            is_scheduled: Cell::new(false),
            has_orphans: Cell::new(false),
            has_immediate_in_tree: Cell::new(false),
            awaits_datagrams_in_tree: Cell::new(false),
            last_upkeep: Cell::new(0),
            tree: Tree::new(),
            lines: Lines::new(),
            timeouts: Wheel::new(Linked::new()),
            ticks: Wheel::new(Linked::new()),
            stand_ins: Wheel::new(StandIns::new()),
            ledger: RefCell::new(None),
            mistakes: Mistakes::new(),
        }
    }

    /// How many timers are armed. Only a patched nginx tells the store of every cancel.
    #[inline]
    pub fn armed(&self) -> u64 {
        let counts = &self.counts;
        (counts.stand_ins_armed.get() + counts.others_armed.get()).saturating_sub(counts.gone.get())
    }

    /// How many timers have ever been armed, other than connections' timeouts.
    #[inline]
    pub fn others_armed(&self) -> u64 {
        self.counts.others_armed.get()
    }

    #[inline]
    pub fn has_lazy_callers(&self) -> bool {
        self.has_lazy_callers.get()
    }

    #[inline]
    pub fn is_tree(&self) -> bool {
        self.form.get() == Form::Tree
    }

    #[inline]
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// The address of each set of lists, for a debugger.
    pub const fn lists(&self) -> [*const (); 3] {
        [self.lines.address(), self.ticks.lists.address(), self.timeouts.lists.address()]
    }
}

#[inline]
fn increment(counter: &Cell<u64>) {
    counter.set(counter.get() + 1);
}
