//! A timing wheel, over any kind of list.
//!
//! The *near level* is a ring of `NEAR` one-millisecond slots that starts at the cursor. Later
//! items wait in the *far level*, a ring of coarse buckets. A bucket holds every item whose time
//! falls on it, on whichever lap, and has a *floor* that is no later than any of them. Once a
//! bucket's whole span fits in the near level, its items move down a few at a time, long before
//! they are due.
//!
//! Items leave their lists without the wheel's knowledge. So all that it remembers is a bound:
//!
//! - a list that holds an item is *open*, and an open list may turn out to be empty;
//! - `cursor <= first`, and `first` is no later than any open slot or any floor.
//!
//! Adding to an open list changes neither, which is what makes arming cheap.
#![forbid(unsafe_code)]

use std::cell::Cell;

use super::bitmap::Bitmap;
use crate::nginx::{Msec, before, earlier, later};

const BUCKETS: usize = 1024;
/// How long before a far item is due the wheel asks to be woken: time to move ten million down.
const LEAD: Msec = 2000;
/// Items moved, or dropped, in one step of upkeep. At a cache miss or two each, that is 30 µs.
pub const UPKEEP_STEP: usize = 128;
/// Further off than the clock will get, yet near enough to compare with it.
pub const NEVER: Msec = 1 << 60;

/// The slots, the buckets, and one list for what is left of a bucket on its way down.
pub const fn lists_for(near: usize) -> usize {
    near + BUCKETS + 1
}

/// Numbered lists. The wheel opens a list before any other use of it.
pub trait Lists {
    type Item: Copy;

    /// Makes a list empty, without touching any item that was in it.
    fn open(&self, list: usize);
    fn is_empty(&self, list: usize) -> bool;
    fn push_newest(&self, list: usize, item: Self::Item);
    fn push_oldest(&self, list: usize, item: Self::Item);
    fn oldest(&self, list: usize) -> Option<Self::Item>;
    fn pop_newest(&self, list: usize) -> Option<Self::Item>;
    /// Moves all items of `from` to `to`, which is empty.
    fn move_all(&self, from: usize, to: usize);
    fn time_of(&self, item: Self::Item) -> Msec;
    /// Starts loading the items of these open lists, which are about to come due.
    fn warm(&self, lists: impl Iterator<Item = usize>);
}

/// Slots that are warmed together. Walking one cold list waits for memory at every step, and
/// walking several at once overlaps those waits.
pub const WARM_SLOTS: usize = 16;

#[repr(C)]
pub struct Wheel<L, const NEAR: usize> {
    cursor: Cell<Msec>,
    pub lists: L,
    first: Cell<Msec>,
    /// The lowest floor.
    far_floor: Cell<Msec>,
    /// Slots before this time have been warmed.
    warmed: Cell<Msec>,
    open: Bitmap,
    floors: [Cell<Msec>; BUCKETS + 1],
}

impl<L: Lists, const NEAR: usize> Wheel<L, NEAR> {
    /// The milliseconds that one bucket covers.
    const SPAN: Msec = NEAR / 4;
    const MOVING: usize = NEAR + BUCKETS;

    pub const fn new(lists: L) -> Self {
        assert!(
            NEAR.is_power_of_two() && NEAR - Self::SPAN > LEAD && lists_for(NEAR) <= Bitmap::BITS
        );
        Wheel {
            cursor: Cell::new(0),
            lists,
            first: Cell::new(NEVER),
            far_floor: Cell::new(NEVER),
            warmed: Cell::new(0),
            open: Bitmap::new(),
            floors: [const { Cell::new(0) }; BUCKETS + 1],
        }
    }

    /// Makes the wheel empty without touching its items.
    pub fn reset(&self, now: Msec) {
        self.open_lists().for_each(|list| self.open.clear(list));
        self.cursor.set(now);
        self.warmed.set(now);
        self.first.set(now.wrapping_add(NEVER));
        self.far_floor.set(now.wrapping_add(NEVER));
    }

    /// The earliest time that the wheel accepts.
    pub fn cursor(&self) -> Msec {
        self.cursor.get()
    }

    /// The list for a time, if that is open and needs no other change.
    #[inline]
    pub fn ready_list(&self, time: Msec) -> Option<usize> {
        let ahead = time.wrapping_sub(self.cursor.get());
        if ahead < NEAR {
            return Some(time % NEAR).filter(|&slot| self.open.has(slot));
        }
        let bucket = Self::bucket_of(time);
        (!before(time, self.floors[bucket].get()) && self.open.has(NEAR + bucket))
            .then_some(NEAR + bucket)
    }

    /// Adds an item whose time is not before the cursor.
    #[inline]
    pub fn insert(&self, item: L::Item, time: Msec) {
        self.lists.push_newest(self.list_for(time), item);
    }

    /// False if no item is due at `now`; true if one may be.
    #[inline]
    pub fn may_be_due(&self, now: Msec) -> bool {
        !before(now, self.first.get())
    }

    /// True only if it holds no item.
    #[inline]
    pub fn is_known_empty(&self) -> bool {
        self.first.get().wrapping_sub(self.cursor.get()) > NEVER / 2
    }

    /// The earliest item, if it is due at `limit`. Moves the cursor to it.
    #[inline]
    pub fn first_due(&self, limit: Msec) -> Option<L::Item> {
        if !self.may_be_due(limit) {
            return None;
        }
        let Some(item) = self.item_at_first(0) else { return self.find_first_due(limit) };
        self.step_to_first();
        Some(item)
    }

    /// When the wheel next needs attention, and an item that it needs it for. That is the earliest
    /// item's time, or `LEAD` before a far one's.
    #[inline]
    pub fn next_wake(&self) -> Option<(Msec, L::Item)> {
        if self.is_known_empty() {
            return None;
        }
        self.item_at_first(LEAD)
            .map(|item| (self.first.get(), item))
            .or_else(|| self.find_next_wake())
    }

    /// Moves the cursor towards `time`, and a few far items down if any now fit in the near level.
    /// Returns whether there are more to move.
    pub fn advance(&self, time: Msec) -> bool {
        self.cursor.set(later(self.cursor.get(), earlier(time, self.first.get())));
        if self.can_move_down() {
            self.move_down();
        }
        self.can_move_down()
    }

    /// Every open list, such that items with equal times come in the order of their adding.
    pub fn open_lists(&self) -> impl Iterator<Item = usize> {
        let moving = self.open.within(Self::MOVING, Self::MOVING + 1);
        moving.chain(self.open.within(NEAR, Self::MOVING)).chain(self.open.within(0, NEAR))
    }

    /// The oldest item of the slot at `first`, unless a far one may come within `margin` of it.
    #[inline]
    fn item_at_first(&self, margin: Msec) -> Option<L::Item> {
        let first = self.first.get();
        let is_near = first.wrapping_sub(self.cursor.get()) < NEAR
            && before(first.wrapping_add(margin), self.far_floor.get());
        if is_near && self.open.has(first % NEAR) { self.lists.oldest(first % NEAR) } else { None }
    }

    #[inline(never)]
    fn find_first_due(&self, limit: Msec) -> Option<L::Item> {
        loop {
            let slot = self.earliest_slot();
            if !self.may_be_due(limit) {
                return None;
            }
            self.step_to_first();
            match slot {
                Some(slot) => return self.lists.oldest(slot),
                // The clock has overtaken the upkeep, so far items must come down now.
                None => self.move_down(),
            }
        }
    }

    #[inline(never)]
    fn find_next_wake(&self) -> Option<(Msec, L::Item)> {
        let far_wake = || self.far_floor.get().wrapping_sub(LEAD);
        let mut slot = self.earliest_slot();
        if slot.is_none() || before(far_wake(), self.first.get()) {
            let bucket = self.lowest_bucket();
            slot = self.earliest_slot();
            if slot.is_none() || before(far_wake(), self.first.get()) {
                return Some((far_wake(), self.lists.oldest(bucket?)?));
            }
        }
        self.warm(self.first.get());
        Some((self.first.get(), self.lists.oldest(slot?)?))
    }

    #[inline]
    fn step_to_first(&self) {
        self.cursor.set(self.first.get());
        self.warm(self.first.get());
    }

    fn bucket_of(time: Msec) -> usize {
        time / Self::SPAN % BUCKETS
    }

    #[inline]
    fn list_for(&self, time: Msec) -> usize {
        self.first.set(earlier(self.first.get(), time));
        if time.wrapping_sub(self.cursor.get()) < NEAR {
            self.open_list(time % NEAR);
            return time % NEAR;
        }
        let bucket = Self::bucket_of(time);
        let floor = &self.floors[bucket];
        floor.set(if self.open_list(NEAR + bucket) { time } else { earlier(floor.get(), time) });
        self.far_floor.set(earlier(self.far_floor.get(), time));
        NEAR + bucket
    }

    /// Returns whether it was closed.
    #[inline]
    fn open_list(&self, list: usize) -> bool {
        let was_closed = !self.open.has(list);
        if was_closed {
            self.open.set(list);
            self.lists.open(list);
        }
        was_closed
    }

    /// Raises `first` to the earliest slot that holds an item and returns that, unless the far
    /// level's floor comes no later.
    #[inline]
    fn earliest_slot(&self) -> Option<usize> {
        let (cursor, far_floor) = (self.cursor.get(), self.far_floor.get());
        let end = far_floor.wrapping_sub(cursor).min(NEAR);
        let mut ahead = self.first.get().wrapping_sub(cursor);
        while ahead < end {
            let from = cursor.wrapping_add(ahead) % NEAR;
            let to = (from + end - ahead).min(NEAR);
            let found = self.open.next(from, to);
            ahead += found.unwrap_or(to) - from;
            if let Some(slot) = found {
                if !self.lists.is_empty(slot) {
                    self.first.set(cursor.wrapping_add(ahead));
                    return found;
                }
                self.open.clear(slot);
            }
        }
        self.first.set(far_floor);
        None
    }

    /// Closes the far lists that are empty, and returns the one with the lowest floor.
    fn lowest_bucket(&self) -> Option<usize> {
        let likely = NEAR + Self::bucket_of(self.far_floor.get());
        let has_the_floor =
            self.open.has(likely) && self.floors[likely - NEAR].get() == self.far_floor.get();
        if has_the_floor && !self.open.has(Self::MOVING) && !self.lists.is_empty(likely) {
            return Some(likely);
        }
        let (mut floor, mut lowest) = (self.cursor.get().wrapping_add(NEVER), None);
        for list in self.open.within(NEAR, Self::MOVING + 1) {
            if self.lists.is_empty(list) {
                self.open.clear(list);
            } else if !before(floor, self.floors[list - NEAR].get()) {
                (floor, lowest) = (self.floors[list - NEAR].get(), Some(list));
            }
        }
        self.far_floor.set(floor);
        lowest
    }

    #[inline]
    fn can_move_down(&self) -> bool {
        before(self.far_floor.get() | (Self::SPAN - 1), self.cursor.get().wrapping_add(NEAR))
    }

    /// The newest goes first, to the old end of its next list. That keeps the order of adding,
    /// since whatever went straight to that list was added later still.
    #[inline(never)]
    fn move_down(&self) {
        for _ in 0..UPKEEP_STEP {
            let is_moving = self.open.has(Self::MOVING);
            if let Some(item) = is_moving.then(|| self.lists.pop_newest(Self::MOVING)).flatten() {
                self.lists.push_oldest(self.list_for(self.lists.time_of(item)), item);
                continue;
            }
            let Some(bucket) = self.lowest_bucket().filter(|_| self.can_move_down()) else {
                return;
            };
            self.open_list(Self::MOVING);
            self.lists.move_all(bucket, Self::MOVING);
            self.floors[BUCKETS].set(self.far_floor.get());
            self.open.clear(bucket);
        }
    }

    /// Only a crowded stretch of the wheel is worth it.
    #[inline]
    fn warm(&self, time: Msec) {
        let from = time % NEAR;
        if self.warmed.get().wrapping_sub(time).wrapping_sub(1) >= WARM_SLOTS
            && self.open.is_full_after(from)
        {
            self.warmed.set(time.wrapping_add(WARM_SLOTS));
            self.lists.warm(self.open.within(from, (from + WARM_SLOTS).min(NEAR)));
        }
    }
}
