//! The thread that looks at the worker while it is busy, and sleeps while it is idle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::alarm::Alarm;
use super::board::{Board, Case};
use super::line;
use super::saturation::Saturation;
use super::thread::Clock;
use crate::nginx::log_files::LogFiles;
use crate::observe::sample::{self, Holder, Sample, Subject};
use crate::observe::{MS, Record, Running, SECOND};

/// The bounds of the time between two looks, which is otherwise half of the threshold.
const SHORTEST_PERIOD: u64 = 2 * MS;
const LONGEST_PERIOD: u64 = 50 * MS;

/// How long a running worker is given to be held. CPU timers expire on the kernel's tick, which
/// may be 10 ms apart.
const PATIENCE: Duration = Duration::from_millis(25);

/// The samples that are kept of one handler. Older ones make way.
const SAMPLES: usize = 16;

/// A handler is reported as stuck after this long, after each tenfold of it, and then hourly.
const STUCK: u64 = SECOND;
const HOUR: u64 = 3600 * SECOND;

pub fn period(threshold: u64) -> u64 {
    (threshold / 2).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
}

pub struct Watcher {
    board: &'static Board,
    record: &'static Record,
    threshold: u64,
    period: u64,
    holder: Option<Arc<Holder>>,
    log: LogFiles,
    cpu: Clock,
    inquiry: Option<Inquiry>,
}

/// A case, and when its next sample and its next report are due.
struct Inquiry {
    case: Case,
    sample_at: u64,
    report_after: u64,
}

impl Watcher {
    /// Makes a watcher of the calling thread.
    pub fn new(
        board: &'static Board,
        record: &'static Record,
        threshold: u64,
        holder: Option<Arc<Holder>>,
        log: LogFiles,
    ) -> Watcher {
        let period = period(threshold);
        Watcher { board, record, threshold, period, holder, log, cpu: Clock::cpu(), inquiry: None }
    }

    pub fn run(mut self, alarm: &Alarm) {
        let mut saturation = Saturation::new(self.record, self.cpu);
        let mut pause = self.period;
        while self.board.pause(Duration::from_nanos(pause)) {
            // A shorter pause is too short to be sure that the worker has seen the question.
            if pause == self.period && self.record.idle.is_running() {
                self.board.sleep_if_unanswered(alarm);
            }
            let now = Clock::MONOTONIC.read();
            pause = self.look(now).clamp(SHORTEST_PERIOD / 2, self.period);
            if let Some(line) = saturation.check(now, || self.sample_any_handler()) {
                self.board.leave_line(line);
            }
        }
    }

    /// Returns how soon to look again.
    fn look(&mut self, now: u64) -> u64 {
        let Some((running, subject)) = self.board.running(self.record) else {
            self.inquiry = None;
            return self.period;
        };
        let elapsed = now.saturating_sub(running.since);
        let earlier = self.inquiry.take().filter(|inquiry| inquiry.case.since == running.since);
        if elapsed < self.threshold / 2 {
            return self.threshold / 2 - elapsed;
        }

        let mut inquiry = earlier.unwrap_or_else(|| self.open(&running, subject, now));
        if now >= inquiry.sample_at {
            if let Some(sample) = self.sample(&running, subject) {
                let samples = &mut inquiry.case.samples;
                samples.truncate(SAMPLES - 1);
                samples.push_front(sample);
                self.board.leave_case(inquiry.case.clone());
                // So that the samples that are kept span most of the run.
                inquiry.sample_at = now + elapsed / (SAMPLES as u64 / 2);
            }
        }
        if elapsed >= inquiry.report_after && self.is_still(&running) {
            self.report_stuck(&running, &inquiry.case, now);
            inquiry.report_after = elapsed + (9 * inquiry.report_after).min(HOUR);
        }

        // Until the threshold, a case without a sample is in a hurry for one.
        let is_urgent = inquiry.case.samples.is_empty() && elapsed < self.threshold;
        self.inquiry = Some(inquiry);
        if is_urgent { self.period / 8 } else { self.period }
    }

    fn open(&self, running: &Running, subject: Subject, now: u64) -> Inquiry {
        if let Err(error) = sample::can_see_system_calls() {
            self.board.lacks("where a handler is blocked", "/proc/self/syscall", error);
        }
        if self.holder.as_ref().is_some_and(|holder| !holder.has_its_signal()) {
            self.board.lacks(
                "the stack of a handler that computes",
                "a signal",
                "a module has taken it",
            );
        }
        let case = Case {
            since: running.since,
            opened: now,
            cpu_when_opened: self.cpu.read(),
            samples: VecDeque::new(),
            client: sample::client_of(subject).filter(|_| self.is_still(running)),
        };
        self.board.leave_case(case.clone());
        Inquiry { case, sample_at: now, report_after: self.threshold.max(STUCK) }
    }

    fn sample(&self, running: &Running, subject: Subject) -> Option<Sample> {
        let subject = || self.is_still(running).then_some(subject);
        Sample::take(subject, self.holder.as_deref(), PATIENCE)
    }

    /// A sample of whichever handler is running once the worker keeps still, with that handler.
    fn sample_any_handler(&self) -> Option<(usize, Sample)> {
        let mut handler = 0;
        let subject = || {
            let (running, subject) = self.board.running(self.record)?;
            handler = running.handler;
            Some(subject)
        };
        Sample::take(subject, self.holder.as_deref(), PATIENCE).map(|sample| (handler, sample))
    }

    fn is_still(&self, running: &Running) -> bool {
        self.record.handler_since.get() == running.since
    }

    fn report_stuck(&self, running: &Running, case: &Case, now: u64) {
        let verb = format!("{} is stuck", std::process::id());
        let stall = line::Stall {
            verb: &verb,
            running,
            now,
            cpu: self.cpu.read(),
            case: Some(case),
            unlogged: 0,
        };
        for line in self.board.take_lacks().into_iter().chain([stall.to_string()]) {
            self.log.write(&line);
        }
    }
}
