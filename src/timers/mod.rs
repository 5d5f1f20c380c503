//! The timer store.
//!
//! An armed timer is in exactly one place: the [`wheel`], a list of due timers waiting for their
//! [`Kind`]'s turn, or the [`tree`]. Nothing here calls a handler.
//!
//! - [`arming`]: arming and cancelling, by either route.
//! - [`expiry`]: finding and taking what is due.
//! - [`form`]: starting, and moving between the wheel and the tree.
//! - [`guard`]: surviving events that were destroyed while armed.

mod arming;
mod expiry;
mod far;
mod form;
mod gates;
mod guard;
mod kind;
mod ledger;
mod list;
mod mistakes;
mod shadow;
mod tree;
mod wheel;

use std::cell::{Cell, RefCell};

pub use expiry::{Due, Runaway};
pub use kind::{Kind, MARK_PACING, MARK_TIMEOUT, set_mark};

use crate::nginx::{ConnectionTable, Global, Msec, Pool, Queue, QueueHead};

pub static TIMERS: Global<Timers> = Global(Timers::new());

const _: () = assert!(size_of::<Timers>() <= 1280 * 1024, "the store must fit in 1.25 MiB");

/// Apart from the store, which is all zeros so that it takes no room in the file.
static LEDGER: Global<RefCell<ledger::Ledger>> = Global(RefCell::new(ledger::Ledger::new()));

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Uninitialised,
    Wheel,
    Tree,
}

/// How the loop wants timers armed.
#[derive(Clone, Copy)]
pub struct Rules {
    pub connections: ConnectionTable,
    /// Whether timers are sorted by kind, and timeouts escape the lazy rule.
    pub prompt: bool,
    /// Whether timeouts may count from a fresher clock than nginx's.
    pub fresh_clock: bool,
}

#[repr(C)]
pub struct Timers {
    /// Passes an event that cannot be a connection's, while the store is plain.
    ordinary: gates::AddressGate,
    /// Passes a timer that is in a list and was not due at the last look. No timer in the wheel
    /// form's tree is that late.
    undue: gates::KeyGate,
    /// The longest delay that needs no thought: 0 unless the store is plain, which is in wheel
    /// form and outside any pool's teardown.
    plain_delays: Cell<Msec>,
    /// Timers armed and timers gone. Two counters keep arming and cancelling independent.
    added: Cell<u64>,
    removed: Cell<u64>,
    /// A time at which no timer is due, if one is known.
    quiet_at: Cell<Option<Msec>>,
    form: Cell<Form>,
    /// Whether a second `init` left timers that look armed. Only the tree can tell those apart.
    has_orphans: Cell<bool>,
    rules: Cell<Rules>,
    /// Timeouts that were due, and were then cancelled or re-armed.
    met: Cell<u64>,
    /// The pool whose cleanup handlers are running.
    dying: Cell<Option<Pool>>,
    waiting: [QueueHead; Kind::ALL.len()],
    tree: tree::Tree,
    wheel: wheel::Wheel,
}

impl Timers {
    const fn new() -> Timers {
        Timers {
            plain_delays: Cell::new(0),
            added: Cell::new(0),
            ordinary: gates::AddressGate::new(),
            undue: gates::KeyGate::new(),
            quiet_at: Cell::new(None),
            has_orphans: Cell::new(false),
            form: Cell::new(Form::Uninitialised),
            removed: Cell::new(0),
            rules: Cell::new(Rules::STOCK),
            met: Cell::new(0),
            dying: Cell::new(None),
            waiting: [const { QueueHead::new() }; Kind::ALL.len()],
            tree: tree::Tree::new(),
            wheel: wheel::Wheel::new(),
        }
    }

    #[inline(always)]
    pub fn armed(&self) -> u64 {
        self.added.get() - self.removed.get()
    }

    /// How many due timeouts were met by their answer since the last call.
    #[inline(always)]
    pub fn take_met(&self) -> u64 {
        self.met.take()
    }

    pub fn is_tree(&self) -> bool {
        self.form.get() == Form::Tree
    }

    /// Every array of list heads, for a debugger.
    pub const fn heads(&'static self) -> [&'static [QueueHead]; 3] {
        [&self.waiting, &self.wheel.far.lists, &self.wheel.near.0]
    }

    #[inline(always)]
    fn waiting(&'static self, kind: Kind) -> Queue {
        self.waiting[kind as usize].queue()
    }
}

impl Rules {
    const STOCK: Rules =
        Rules { connections: ConnectionTable::EMPTY, prompt: false, fresh_clock: false };
}

#[inline(always)]
fn increment(counter: &Cell<u64>) {
    counter.set(counter.get() + 1);
}
