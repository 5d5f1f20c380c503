//! The event loop.
//!
//! [`stock`] and [`prompt`] are the two orders in which an iteration can go. Both are built from
//! the same parts: [`poll`], [`posted`], [`accept_mutex`], and [`monitor`], through which they
//! call every handler. [`lag`] and [`linger`] explain what the monitor sees.

mod accept_mutex;
mod clock;
pub mod lag;
mod linger;
mod monitor;
mod poll;
pub mod posted;
pub mod prompt;
mod stock;

use std::cell::Cell;

use crate::nginx::{Cycle, Global, LoopHost, Pool, host};
use crate::observe::{Format, Modes, Observer};
use crate::timers::{Rules, TIMERS};

/// A worker's configuration.
#[derive(Clone, Copy)]
pub struct Settings {
    pub prompt: bool,
    pub tree: bool,
    pub timer_resolution: bool,
    /// In nanoseconds; `u64::MAX` for off.
    pub stall_threshold: u64,
    /// Where its figures are shown, if it is a worker.
    pub slot: Option<u32>,
}

pub static OBSERVER: Global<Observer> = Global(Observer::new());
static CYCLE: Global<Cell<Option<Cycle>>> = Global(Cell::new(None));

static SETTINGS: Global<Cell<Settings>> = Global(Cell::new(Settings {
    prompt: false,
    tree: false,
    timer_resolution: false,
    stall_threshold: u64::MAX,
    slot: None,
}));

#[inline(always)]
pub fn settings() -> Settings {
    SETTINGS.get()
}

#[inline(always)]
fn nginx() -> LoopHost {
    host().event_loop()
}

/// Readies the loop in a process whose connections are allocated.
pub fn start(cycle: Cycle, settings: Settings) {
    SETTINGS.set(settings);
    CYCLE.set(Some(cycle));
    let connections = cycle.connections();
    let fresh_clock = settings.prompt && !settings.timer_resolution;
    TIMERS.configure(Rules { connections, prompt: settings.prompt, fresh_clock }, settings.tree);
    monitor::start(cycle);
    publish_modes();
    linger::start();
    prompt::start(connections);
}

/// nginx's `ngx_process_events_and_timers`.
pub fn iterate(cycle: Cycle) {
    monitor::begin_iteration();
    if settings().prompt {
        prompt::iterate(cycle);
    } else {
        stock::iterate(cycle);
    }
    monitor::end_iteration();
}

/// Lets go of a pool whose memory is about to be freed.
#[inline(always)]
pub fn pool_freed(pool: Pool) {
    TIMERS.pool_freed(pool);
}

/// Gives modules that walk the timers at shutdown a real tree.
pub fn move_timers_to_tree() {
    TIMERS.move_to_tree();
    publish_modes();
}

/// The status page, with this worker's own figures up to date.
pub fn status(format: Format) -> (&'static str, String) {
    monitor::publish_timers();
    OBSERVER.status(format, CYCLE.get().expect("the loop has started"), nginx().monotonic_ns())
}

fn publish_modes() {
    let shutting_down = host().has_event_loop() && nginx().exiting() != 0;
    OBSERVER.record().set_modes(Modes {
        prompt: settings().prompt,
        tree: TIMERS.is_tree(),
        shutting_down,
    });
}
