//! The wheel's far level: a ring of coarse buckets for timers beyond the near level.
//!
//! A bucket holds every timer whose span falls on it, on whichever lap, in arming order. Its floor
//! is no later than any of them, so a bucket that holds only later laps is never visited.

use std::cell::Cell;

use super::list;
use crate::nginx::{Msec, Node, Queue, QueueHead, before};

/// The milliseconds that one bucket covers.
pub const SPAN: Msec = 2048;
const BUCKETS: usize = 1024;
/// An extra list: what is left of the bucket that is on its way down.
const MOVING: usize = BUCKETS;
pub const LISTS: usize = BUCKETS + 1;
/// Further off than the clock will get, yet near enough to compare with it.
pub const NEVER: Msec = 1 << 60;

fn bucket_of(key: Msec) -> usize {
    key / SPAN % BUCKETS
}

#[repr(C)]
pub struct Far {
    /// The lowest floor.
    floor: Cell<Msec>,
    /// The floor of an empty list.
    never: Cell<Msec>,
    /// One bit for each list whose floor is not `never`.
    used: [Cell<u64>; LISTS.div_ceil(64)],
    floors: [Cell<Msec>; LISTS],
    pub lists: [QueueHead; LISTS],
}

impl Far {
    pub const fn new() -> Far {
        Far {
            floor: Cell::new(0),
            never: Cell::new(0),
            used: [const { Cell::new(0) }; LISTS.div_ceil(64)],
            floors: [const { Cell::new(0) }; LISTS],
            lists: [const { QueueHead::new() }; LISTS],
        }
    }

    pub fn reset(&'static self, now: Msec) {
        self.never.set(now.wrapping_add(NEVER));
        self.floor.set(self.never.get());
        for index in 0..LISTS {
            self.lists[index].queue().reset();
            self.retire(index);
        }
    }

    /// No far timer is due before this time.
    #[inline(always)]
    pub fn floor(&self) -> Msec {
        self.floor.get()
    }

    /// The list for a timer, provided that its floor is low enough as it stands.
    #[inline(always)]
    pub fn covering(&'static self, key: Msec) -> Option<Queue> {
        let index = bucket_of(key);
        (!before(key, self.floors[index].get())).then(|| self.lists[index].queue())
    }

    /// The list for a timer, with its floor lowered to match.
    pub fn cover(&'static self, key: Msec) -> Queue {
        let index = bucket_of(key);
        self.lower(index, key);
        self.lists[index].queue()
    }

    /// Forgets the floors of emptied lists, and returns the list with the lowest that is left.
    pub fn lowest(&'static self) -> Option<Queue> {
        self.lowest_index().map(|index| self.lists[index].queue())
    }

    /// Takes a timer out of a bucket whose whole span is before `limit`.
    ///
    /// The newest comes first, for the caller to put at the front of its next list. That keeps
    /// arming order, since whatever went straight to that list was armed later still.
    #[inline]
    pub fn take_ripe(&'static self, limit: Msec) -> Option<Node> {
        let moving = self.lists[MOVING].queue();
        loop {
            if let Some(node) = list::back(moving) {
                node.link().unlink();
                return Some(node);
            }
            let index = self.lowest_index().filter(|_| self.is_ripe(limit))?;
            moving.append(self.lists[index].queue());
            self.lower(MOVING, self.floors[index].get());
            self.retire(index);
        }
    }

    #[inline(always)]
    pub fn is_ripe(&self, limit: Msec) -> bool {
        before(self.floor() | (SPAN - 1), limit)
    }

    /// Every list, such that timers with equal deadlines come in arming order.
    pub fn in_order(&'static self) -> impl Iterator<Item = Queue> {
        self.lists[MOVING..].iter().chain(&self.lists[..MOVING]).map(QueueHead::queue)
    }

    fn lowest_index(&'static self) -> Option<usize> {
        let (mut floor, mut lowest) = (self.never.get(), None);
        for (word, used) in self.used.iter().enumerate() {
            let mut bits = used.get();
            while bits != 0 {
                let index = 64 * word + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                if self.lists[index].queue().is_empty() {
                    self.retire(index);
                } else if before(self.floors[index].get(), floor) {
                    (floor, lowest) = (self.floors[index].get(), Some(index));
                }
            }
        }
        self.floor.set(floor);
        lowest
    }

    fn lower(&self, index: usize, key: Msec) {
        let used = &self.used[index / 64];
        used.set(used.get() | 1 << (index % 64));
        for floor in [&self.floors[index], &self.floor] {
            if before(key, floor.get()) {
                floor.set(key);
            }
        }
    }

    fn retire(&self, index: usize) {
        let used = &self.used[index / 64];
        used.set(used.get() & !(1 << (index % 64)));
        self.floors[index].set(self.never.get());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_change_at_span_boundaries_and_come_round() {
        let lap = SPAN * BUCKETS;
        let keys = [0, SPAN - 1, SPAN, lap - 1, lap, 7 * lap + SPAN, Msec::MAX];
        assert_eq!(keys.map(bucket_of), [0, 0, 1, BUCKETS - 1, 0, 1, BUCKETS - 1]);
    }
}
