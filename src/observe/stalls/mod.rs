//! Reports of a worker that is stalled, stuck or saturated.
//!
//! The worker only notes which handler it is in. A second [`thread`], the [`watcher`], looks at
//! that note twice per threshold and samples a handler that has run for half of it. When the
//! handler returns, the worker logs the most typical sample. If it does not return, the watcher
//! does. The watcher also notices [`saturation`]. [`line`] words all three.
//!
//! While the worker is idle the watcher sleeps. The worker does not wake it, but sets an [`alarm`]
//! and calls that off if it is soon idle again. So a slow tick wakes one thread, as on stock.

mod alarm;
mod board;
mod line;
mod saturation;
mod thread;
mod watcher;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::sample::Holder;
use super::{Cause, Record, Running, SECOND};
use crate::nginx::log::{ERROR, log};
use crate::nginx::log_files::{LogFiles, Reopening};
use crate::nginx::{Cycle, Event};
use alarm::Alarm;
use board::Board;
use thread::{Clock, Thread};
use watcher::Watcher;

/// Lines that may come at once. After them there is one a second.
const BURST: u64 = 5;

/// The worker's side of the watch.
pub struct Stalls {
    /// `u64::MAX` for off.
    threshold: Cell<u64>,
    reopening: Cell<Reopening>,
    /// Whether the alarm was set after a long sleep, so that the next is likely to be long too.
    /// Otherwise calling it off would cost each request two system calls.
    may_call_off: Cell<bool>,
    board: Board,
    watch: RefCell<Option<Watch>>,
    /// When the allowance of lines will be whole again.
    refilled: Cell<u64>,
    unlogged: Cell<u64>,
}

/// What it takes to start the watcher again.
struct Watch {
    board: &'static Board,
    record: &'static Record,
    cycle: Cycle,
    holder: Option<Arc<Holder>>,
    thread: Option<(Thread, Arc<Alarm>)>,
}

impl Stalls {
    pub const fn new() -> Stalls {
        Stalls {
            threshold: Cell::new(u64::MAX),
            reopening: Cell::new(Reopening::NEVER),
            may_call_off: Cell::new(false),
            board: Board::new(),
            watch: RefCell::new(None),
            refilled: Cell::new(0),
            unlogged: Cell::new(0),
        }
    }

    pub fn start(&'static self, cycle: Cycle, record: &'static Record, threshold: u64) {
        self.threshold.set(threshold);
        let holder = Holder::new()
            .inspect_err(|error| {
                self.board.lacks("the stack of a handler that computes", "a CPU timer", error)
            })
            .ok()
            .map(Arc::new);
        self.watch.replace(Some(Watch { board: &self.board, record, cycle, holder, thread: None }));
        self.restart_watcher();
    }

    pub fn stop(&self) {
        self.threshold.set(u64::MAX);
        self.reopening.set(Reopening::NEVER);
        if let Some(mut watch) = self.watch.take() {
            watch.end_thread();
        }
    }

    #[inline]
    pub fn poll_begins(&self, timeout: u64) {
        if self.reopening.get().has_happened() {
            self.restart_watcher();
        }
        if self.may_call_off.get() && timeout != 0 {
            self.call_off_alarm(timeout);
        }
    }

    #[inline]
    pub fn poll_ended(&self, slept: u64) {
        if self.board.is_asked() {
            self.answer_watcher(slept);
        }
    }

    /// Always inlined, so that the address of its local is in the loop's own frame.
    #[inline(always)]
    pub fn handler_begins(&self, event: Event, cause: Cause) {
        let local = std::mem::MaybeUninit::<u8>::uninit();
        self.board.note_handler(event, cause, local.as_ptr().expose_provenance());
    }

    #[inline]
    pub fn is_stall(&self, duration: u64) -> bool {
        duration > self.threshold.get()
    }

    #[cold]
    pub fn report(&self, running: Running, now: u64) {
        let case = self.board.take_case(running.since);
        let refilled = self.refilled.get().max(now) + SECOND;
        if refilled - now > BURST * SECOND {
            return self.unlogged.set(self.unlogged.get() + 1);
        }
        self.refilled.set(refilled);

        let stall = line::Stall {
            verb: "stalled",
            running: &running,
            now,
            cpu: Clock::cpu().read(),
            case: case.as_ref(),
            unlogged: self.unlogged.take(),
        };
        for line in self.board.take_lacks().into_iter().chain([stall.to_string()]) {
            log!(ERROR, "{line}");
        }
    }

    #[cold]
    fn call_off_alarm(&self, timeout: u64) {
        self.may_call_off.set(false);
        if timeout >= watcher::period(self.threshold.get()) {
            self.with_alarm(|alarm| self.board.call_off(alarm));
        }
    }

    fn with_alarm(&self, action: impl FnOnce(&Alarm)) {
        if let Some(Watch { thread: Some((_, alarm)), .. }) = &*self.watch.borrow() {
            action(alarm);
        }
    }

    #[cold]
    fn answer_watcher(&self, slept: u64) {
        let period = watcher::period(self.threshold.get());
        self.with_alarm(|alarm| {
            if self.board.answer(alarm, period) {
                self.may_call_off.set(slept >= period);
            }
        });
        if let Some(line) = self.board.take_line() {
            log!(ERROR, "{line}");
        }
    }

    /// The watcher has descriptors of its own, so only a new one can have the reopened logs.
    #[cold]
    fn restart_watcher(&self) {
        let mut watch = self.watch.borrow_mut();
        let Some(watch) = watch.as_mut() else { return };
        watch.end_thread();
        self.reopening.set(Reopening::of(watch.cycle));
        watch.thread = LogFiles::of(watch.cycle)
            .and_then(|log| {
                let (descriptors, alarm) = (log.descriptors(), Arc::new(Alarm::new()?));
                let (holder, theirs) = (watch.holder.clone(), Arc::clone(&alarm));
                let watcher =
                    Watcher::new(watch.board, watch.record, self.threshold.get(), holder, log);
                Thread::spawn(descriptors, alarm.descriptor(), move || watcher.run(&theirs))
                    .map(|thread| (thread, alarm))
            })
            .inspect_err(|error| self.board.lacks("what a handler was doing", "a thread", error))
            .ok();
    }
}

impl Watch {
    fn end_thread(&mut self) {
        if let Some((thread, alarm)) = self.thread.take() {
            self.board.dismiss_watcher(&alarm, || thread.join());
        }
    }
}
