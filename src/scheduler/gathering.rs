//! When timers with no delay fire.
//!
//! Stock fires them after a whole batch of events, and modules arm them for work that no reply
//! should wait for. So those of several turns gather, and fire together before the next poll. They
//! gather only up to a cost, which is what a tick or a light client may then have to wait.

use super::MS;

/// How much work may gather.
const LIMIT: u64 = 2 * MS;

pub struct Gathering<Owner> {
    /// The turns that have left timers.
    owners: Vec<Owner>,
    /// What one turn's timers have lately cost.
    cost: u64,
    /// Differs from the last whenever a timer has been added.
    stamp: (u64, usize),
}

impl<Owner> Gathering<Owner> {
    pub const fn new() -> Self {
        Gathering { owners: Vec::new(), cost: LIMIT, stamp: (0, 0) }
    }

    /// For a turn that ends while timers wait, its own or others'. Returns whether they may go on.
    pub fn may_wait(&mut self, owner: Owner, stamp: (u64, usize)) -> bool {
        if std::mem::replace(&mut self.stamp, stamp) != stamp {
            self.owners.push(owner);
        }
        self.owners.len() as u64 * self.cost < LIMIT
    }

    /// Divides what the timers have cost among their owners. Returns false if there are none.
    pub fn fired(&mut self, cost: u64, mut charge: impl FnMut(Owner, u64)) -> bool {
        let Some(each) = cost.checked_div(self.owners.len() as u64) else { return false };
        self.cost = (3 * self.cost + each) / 4;
        self.stamp = (0, 0);
        self.owners.drain(..).for_each(|owner| charge(owner, each));
        true
    }
}
