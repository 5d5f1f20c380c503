//! All that the worker and its watcher share, beside the worker's record.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::alarm::Alarm;
use crate::nginx::Event;
use crate::nginx::client::Client;
use crate::observe::sample::{Sample, Subject};
use crate::observe::{Cause, Record, Running, futex};

/// The worker has polled since the watcher last asked.
const ANSWERED: u32 = 0;
/// The watcher wants to know whether the worker is still polling.
const ASKED: u32 = 1;
/// The watcher had no answer, and sleeps until the alarm rings.
const ASLEEP: u32 = 2;
/// The worker has come out of its poll since, and has set the alarm.
const ALARM_SET: u32 = 3;
const DISMISSED: u32 = 4;

/// What the watcher has found out about one run of a handler.
#[derive(Clone)]
pub struct Case {
    /// When the handler began, which tells this run from any other.
    pub since: u64,
    /// When the watcher first looked, and the worker's CPU time then.
    pub opened: u64,
    pub cpu_when_opened: u64,
    pub samples: VecDeque<Sample>,
    /// For want of any sample.
    pub client: Option<Client>,
}

pub struct Board {
    event: AtomicUsize,
    handler: AtomicUsize,
    loop_frame: AtomicUsize,
    cause: AtomicU8,
    state: AtomicU32,
    notes: Mutex<Notes>,
}

/// Locked only to move things in or out, so the worker never waits long.
struct Notes {
    case: Option<Case>,
    line: Option<String>,
    /// Each line on what cannot be reported, and whether it has been logged.
    lacks: Vec<(String, bool)>,
}

impl Board {
    pub const fn new() -> Board {
        Board {
            event: AtomicUsize::new(0),
            handler: AtomicUsize::new(0),
            loop_frame: AtomicUsize::new(0),
            cause: AtomicU8::new(0),
            state: AtomicU32::new(ANSWERED),
            notes: Mutex::new(Notes { case: None, line: None, lacks: Vec::new() }),
        }
    }

    #[inline]
    pub fn note_handler(&self, event: Event, cause: Cause, loop_frame: usize) {
        self.event.store(event.address(), Relaxed);
        self.handler.store(event.handler(), Relaxed);
        self.loop_frame.store(loop_frame, Relaxed);
        self.cause.store(cause as u8, Relaxed);
    }

    /// The running handler. The worker's stores are not ordered, so for a handler that is just
    /// beginning this may mix it with the last. One that has run for long is exact.
    pub fn running(&self, record: &Record) -> Option<(Running, Subject)> {
        let since = record.handler_since.get();
        fence(Acquire);
        let cause = *Cause::ALL.get(usize::from(self.cause.load(Relaxed)))?;
        let running = Running { handler: self.handler.load(Relaxed), cause, since };
        let subject =
            Subject { event: self.event.load(Relaxed), loop_frame: self.loop_frame.load(Relaxed) };
        fence(Acquire);
        (since != 0 && record.handler_since.get() == since).then_some((running, subject))
    }

    /// For the worker, after each poll. It needs no fence: if it misses a question that is just
    /// being asked, the watcher has a whole period in which to see that it is out of the poll.
    #[inline]
    pub fn is_asked(&self) -> bool {
        self.state.load(Relaxed) != ANSWERED
    }

    /// A watcher that is asleep is woken only after `delay`. Returns whether it was asleep.
    pub fn answer(&self, alarm: &Alarm, delay: u64) -> bool {
        let _ = self.state.compare_exchange(ASKED, ANSWERED, SeqCst, SeqCst);
        let was_asleep = self.state.compare_exchange(ASLEEP, ALARM_SET, SeqCst, SeqCst).is_ok();
        if was_asleep {
            alarm.set(delay);
        }
        was_asleep
    }

    /// For the worker, before a poll: lets the watcher sleep on, unless it has been woken.
    pub fn call_off(&self, alarm: &Alarm) {
        if self.state.compare_exchange(ALARM_SET, ASLEEP, SeqCst, SeqCst).is_ok() {
            alarm.set(0);
        }
    }

    /// For the watcher: sleeps for `time`. Returns false if it has been dismissed.
    pub fn pause(&self, time: Duration) -> bool {
        let _ = self.state.compare_exchange(ANSWERED, ASKED, SeqCst, SeqCst);
        // The worker may answer before the wait has begun, which then ends at once.
        let began = std::time::Instant::now();
        loop {
            match (self.state.load(SeqCst), time.checked_sub(began.elapsed())) {
                (DISMISSED, _) => return false,
                (_, None) => return true,
                (state, left) => futex::wait(&self.state, state, left),
            }
        }
    }

    /// For the watcher, after a pause at whose end the worker is in its poll: if it was there all
    /// along, sleeps until an alarm rings that has not been called off.
    pub fn sleep_if_unanswered(&self, alarm: &Alarm) {
        let mut is_asleep = self.state.compare_exchange(ASKED, ASLEEP, SeqCst, SeqCst).is_ok();
        while is_asleep && alarm.wait().is_ok() {
            is_asleep =
                self.state.compare_exchange(ALARM_SET, ANSWERED, SeqCst, SeqCst) == Err(ASLEEP);
        }
    }

    pub fn dismiss_watcher(&self, alarm: &Alarm, wait_for_it: impl FnOnce()) {
        self.state.store(DISMISSED, SeqCst);
        alarm.set(1);
        futex::wake(&self.state);
        wait_for_it();
        self.state.store(ANSWERED, SeqCst);
    }

    pub fn leave_case(&self, case: Case) {
        let _earlier = self.notes().case.replace(case);
    }

    pub fn take_case(&self, since: u64) -> Option<Case> {
        self.notes().case.take_if(|case| case.since == since)
    }

    /// Leaves a line for the worker to log, which unlike the watcher can reach syslog.
    pub fn leave_line(&self, line: String) {
        self.notes().line = Some(line);
    }

    pub fn take_line(&self) -> Option<String> {
        self.notes().line.take()
    }

    /// Notes that reports cannot say `what`. That is logged once, with the next report.
    pub fn lacks(&self, what: &str, need: &str, error: impl Display) {
        let line =
            format!("evcore: reports of stalls cannot show {what}, for want of {need}: {error}");
        let lacks = &mut self.notes().lacks;
        if lacks.iter().all(|(known, _)| *known != line) {
            lacks.push((line, false));
        }
    }

    pub fn take_lacks(&self) -> Vec<String> {
        let take = |(line, logged): &mut (String, bool)| {
            (!std::mem::replace(logged, true)).then(|| line.clone())
        };
        self.notes().lacks.iter_mut().filter_map(take).collect()
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
