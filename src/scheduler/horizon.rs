//! Up to when timeouts may fire.
//!
//! A timeout must not overtake its answer. A poll with room for everything reports all input that
//! came before it began. So once every turn that it and earlier polls queued is done, timeouts up
//! to that time are true ones. That time is the *horizon*.

use std::collections::VecDeque;

/// Milliseconds on nginx's clock. They are only passed on.
type Msec = usize;

/// A poll's serial number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Poll(u64);

struct Record {
    /// All input that came before this has been reported; `None` if the poll proved nothing.
    time: Option<Msec>,
    holds: u32,
}

/// The polls that the horizon has not passed.
pub struct Polls {
    records: VecDeque<Record>,
    first: u64,
    horizon: Msec,
}

impl Polls {
    pub const fn new() -> Polls {
        Polls { records: VecDeque::new(), first: 0, horizon: 0 }
    }

    /// Starts with no input unread before `time`.
    pub fn start(&mut self, time: Msec) {
        self.horizon = time;
    }

    #[inline]
    pub fn add(&mut self, time: Option<Msec>) -> Poll {
        self.records.push_back(Record { time, holds: 0 });
        Poll(self.first + self.records.len() as u64 - 1)
    }

    /// A poll that can be held, and that no timeout whose input is still unreported comes before.
    #[inline]
    pub fn latest(&mut self) -> Poll {
        match self.records.len() {
            0 => self.add(None),
            len => Poll(self.first + len as u64 - 1),
        }
    }

    /// How far the horizon can get while the latest poll is held.
    pub fn before_latest(&self) -> Msec {
        self.records.iter().rev().skip(1).find_map(|record| record.time).unwrap_or(self.horizon)
    }

    /// Keeps the horizon from passing a poll that it has not passed yet.
    #[inline]
    pub fn hold(&mut self, poll: Poll) {
        self.records[(poll.0 - self.first) as usize].holds += 1;
    }

    #[inline]
    pub fn release(&mut self, poll: Poll) {
        self.records[(poll.0 - self.first) as usize].holds -= 1;
    }

    /// Moves the horizon as far as it can go.
    #[inline]
    pub fn horizon(&mut self) -> Msec {
        while let Some(&Record { time, holds: 0 }) = self.records.front() {
            self.horizon = time.unwrap_or(self.horizon);
            self.records.pop_front();
            self.first += 1;
        }
        self.horizon
    }

    /// As of the last call of [`Polls::horizon`].
    pub fn has_passed(&self, poll: Poll) -> bool {
        poll.0 < self.first
    }
}

/// Stock fires due timers after this many events at most, whatever is left unread.
pub const STOCKS_BATCH: u64 = 512;
/// Lua refuses a timer once 1,024 are pending. Fewer than this cannot bring it near that.
const PILE: u64 = 256;
/// More marks than this are left only by timers that are armed while no event comes.
const MARKS: usize = 1024;

/// Keeps modules' timers from piling up further than on stock, while a long queue holds the
/// horizon back. It opens for a due timer once stock would have fired it, and only if many more
/// have been armed since.
pub struct Valve {
    /// A time, and how many events had been handled and how many timers armed by then.
    marks: VecDeque<(Msec, u64, u64)>,
}

impl Valve {
    pub const fn new() -> Valve {
        Valve { marks: VecDeque::new() }
    }

    /// Takes note of the counts at `now`, and returns a new time up to which the valve is open.
    #[inline]
    pub fn update(&mut self, now: Msec, events: u64, armed: u64) -> Option<Msec> {
        match self.marks.back_mut() {
            Some(last) if last.0 == now => {}
            Some(last) if last.2 == armed => *last = (now, events, armed),
            _ => {
                if self.marks.len() == MARKS {
                    self.marks.pop_front();
                }
                self.marks.push_back((now, events, armed));
            }
        }
        let mut open = None;
        while self
            .marks
            .front()
            .is_some_and(|mark| events - mark.1 >= STOCKS_BATCH && armed - mark.2 >= PILE)
        {
            open = self.marks.pop_front().map(|mark| mark.0);
        }
        open
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_horizon_waits_for_the_oldest_poll_that_is_held() {
        let mut polls = Polls::new();
        let [first, _, third] = [Some(10), Some(11), None].map(|time| polls.add(time));
        polls.hold(first);
        polls.hold(third);
        polls.add(Some(13));
        assert_eq!(polls.horizon(), 0);
        polls.release(first);
        assert_eq!(polls.horizon(), 11);
        polls.release(third);
        assert_eq!(polls.horizon(), 13);
    }

    #[test]
    fn the_valve_needs_both_a_batch_of_events_and_a_pile_of_timers() {
        for (events, armed, open) in [(511, 9000, None), (9000, 255, None), (512, 256, Some(1))] {
            let mut valve = Valve::new();
            valve.update(1, 0, 0);
            assert_eq!(valve.update(2, events, armed), open);
        }
    }
}
