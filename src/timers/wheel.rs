//! The timing wheel. It takes time as an argument, and knows only the nodes that it links.
//!
//! The near level is a ring of one-millisecond slots that starts at the cursor. Later timers wait
//! in the [`Far`] level and move down a slice at a time, long before they are due. Every list
//! has its own head, so a timer leaves by [`crate::nginx::Link::unlink`] alone, without the
//! wheel's knowledge. All that the wheel remembers is therefore a bound, tightened on demand:
//!
//! - `cursor <= first <=` every key, and `cursor < far.floor()`;
//! - a group of slots that holds a timer is marked;
//! - while `witness` is a list with a timer in it, `wake` is what [`Wheel::wake`] would find.

use std::cell::Cell;

use super::far::{self, Far};
use super::gates::Pair;
use super::list;
use crate::nginx::{DEBUG, Msec, Node, Queue, QueueHead, before};

/// Slots in the near level: all that 1.25 MiB allows, and room for nginx's 60 s and 75 s defaults.
pub const NEAR: usize = 79_872;
/// Slots that share a mark.
const GROUP: usize = 32;
/// How long before a far timer is due the wheel asks to be woken: time to move ten million down.
const LEAD: Msec = 2000;
/// Timers moved down in one step.
const SLICE: usize = 256;
/// Slots whose lists are walked together ahead of expiry, and how far from each end.
const WARM_SLOTS: usize = 16;
const WARM_DEPTH: usize = 16;
/// How far off `first` is put when the wheel is empty. It is well short of an empty far bucket's
/// floor, so that no key is close after both.
const NOTHING: Msec = far::NEVER / 2;

const _: () = assert!(NEAR % GROUP == 0 && NEAR - far::SPAN - LEAD > 75_000);

/// The slot for a position in the first two laps of the ring.
#[inline(always)]
fn wrapped(position: usize) -> usize {
    position.min(position.wrapping_sub(NEAR))
}

#[repr(C)]
pub struct Wheel {
    cursor: Cell<Msec>,
    /// The time of slot 0 on the cursor's lap: at the cursor, or less than `NEAR` before it.
    lap: Cell<Msec>,
    first: Cell<Msec>,
    /// How much of the near level lies from `first` on and, if any does, the slot of `first`.
    from_first: Pair,
    wake: Cell<Msec>,
    witness: Cell<Option<Queue>>,
    /// Slots before this time have been prefetched.
    warmed: Cell<Msec>,
    marks: [Cell<bool>; NEAR / GROUP],
    pub far: Far,
    pub near: Slots,
}

#[repr(align(64))]
pub struct Slots(pub [QueueHead; NEAR]);

impl Wheel {
    pub const fn new() -> Wheel {
        Wheel {
            cursor: Cell::new(0),
            lap: Cell::new(0),
            from_first: Pair::new(),
            first: Cell::new(0),
            wake: Cell::new(0),
            witness: Cell::new(None),
            warmed: Cell::new(0),
            marks: [const { Cell::new(false) }; NEAR / GROUP],
            near: Slots([const { QueueHead::new() }; NEAR]),
            far: Far::new(),
        }
    }

    /// Makes the wheel empty without touching its timers.
    pub fn reset(&'static self, now: Msec) {
        self.near.0.iter().for_each(|head| head.queue().reset());
        self.marks.iter().for_each(|mark| mark.set(false));
        self.far.reset(now);
        for time in [&self.cursor, &self.lap, &self.warmed] {
            time.set(now);
        }
        self.set_first(now.wrapping_add(NOTHING));
    }

    /// The earliest key that the wheel accepts.
    pub fn cursor(&self) -> Msec {
        self.cursor.get()
    }

    /// Adds a timer in the common cases, without a call. Otherwise returns false.
    #[inline(always)]
    pub fn try_insert(&'static self, node: Node, key: Msec) -> bool {
        let past_first = key.wrapping_sub(self.first.get());
        let (room, first_slot) = self.from_first.get();
        if past_first < room as usize {
            let index = wrapped(first_slot as usize + past_first);
            // SAFETY: `update_room` keeps the slot below `NEAR` and the room no greater, so the
            // sum is within two laps. This spares arming two bounds checks.
            unsafe { std::hint::assert_unchecked(index < NEAR) };
            self.mark(index).push_back(node.link());
            return true;
        }
        // That leaves the caller any key before `first`, and any decades after it.
        let list = self.far.covering(key).filter(|_| past_first >> 40 == 0);
        list.map(|list| list.push_back(node.link())).is_some()
    }

    /// Adds a timer whose key is not before the cursor.
    #[inline(always)]
    pub fn insert(&'static self, node: Node, key: Msec) {
        if before(key, self.first.get()) {
            self.set_first(key);
        }
        self.forget_wake();
        self.list_for(key).push_back(node.link());
    }

    /// False if no timer is due at `now`; true if one may be.
    #[inline(always)]
    pub fn may_be_due(&self, now: Msec) -> bool {
        !before(now, self.first.get())
    }

    /// The earliest timer, if it is due at `now`. Moves the cursor to it, or else to `now`.
    #[inline(always)]
    pub fn first_due(&'static self, now: Msec) -> Option<Node> {
        if before(now, self.cursor.get()) {
            return None;
        }
        let node = list::front(self.slot(0)).or_else(|| self.advance(now))?;
        Node::from_link(node.link().next()).event().prefetch();
        Some(node)
    }

    /// The remembered answer to [`Wheel::wake`], if it still holds.
    #[inline(always)]
    pub fn known_wake(&self) -> Option<Msec> {
        self.witness.get().filter(|list| !list.is_empty()).map(|_| self.wake.get())
    }

    #[inline(always)]
    pub fn forget_wake(&self) {
        self.witness.set(None);
    }

    /// When the wheel next needs attention: the earliest deadline, or `LEAD` before a far one.
    pub fn wake(&'static self) -> Option<Msec> {
        let far = self.far.lowest().map(|list| (self.far.floor().wrapping_sub(LEAD), list));
        let near = self.tighten_first().map(|slot| (self.first.get(), slot));
        let (wake, witness) = match (near, far) {
            (Some(near), Some(far)) if before(far.0, near.0) => far,
            _ => near.or(far)?,
        };
        self.wake.set(wake);
        self.witness.set(Some(witness));
        Some(wake)
    }

    /// Moves one slice of far timers down, if any now fit in the near level.
    #[inline(always)]
    pub fn upkeep(&'static self) {
        if self.far.is_ripe(self.near_limit()) {
            self.move_down();
        }
    }

    /// Every list, such that timers with equal deadlines come in arming order.
    pub fn lists(&'static self) -> impl Iterator<Item = Queue> {
        self.far.in_order().chain((0..NEAR).map(|distance| self.slot(distance)))
    }

    /// Moves the cursor on from its empty slot. A busy worker's clock moves a slot at a time.
    #[inline(always)]
    fn advance(&'static self, now: Msec) -> Option<Node> {
        let next = self.cursor.get().wrapping_add(1);
        if self.first.get() == self.cursor.get() {
            self.set_first(next);
        }
        if now == self.cursor.get() {
            return None;
        }
        if now != next || !before(now, self.far.floor()) {
            return self.leap(now);
        }
        self.step_to(now);
        self.warm();
        list::front(self.slot(0))
    }

    #[inline(never)]
    fn leap(&'static self, now: Msec) -> Option<Node> {
        while self.may_be_due(now) {
            let slot = self.tighten_first();
            let first = self.first.get();
            if before(now, first) {
                break;
            }
            if let Some(slot) = slot {
                self.step_to(first);
                self.warm();
                return list::front(slot);
            }
            // The clock has overtaken the upkeep, so far timers must come down now.
            self.step_to(first.wrapping_sub(1));
            self.move_down();
        }
        self.step_to(now);
        None
    }

    /// Raises `first` to the earliest near timer and returns its slot, unless the far level's
    /// floor comes no later.
    fn tighten_first(&'static self) -> Option<Queue> {
        let cursor = self.cursor.get();
        let to_far = self.far.floor().wrapping_sub(cursor).min(NOTHING);
        let found = self.scan(self.first.get().wrapping_sub(cursor), to_far.min(NEAR));
        self.set_first(cursor.wrapping_add(found.unwrap_or(to_far)));
        found.map(|distance| self.slot(distance))
    }

    /// The distance, in `from..end`, of the first slot that holds a timer.
    fn scan(&'static self, mut from: usize, end: usize) -> Option<usize> {
        while from < end {
            let index = self.index_of(self.cursor.get().wrapping_add(from));
            let (group, offset) = (index / GROUP, index % GROUP);
            if !self.marks[group].get() {
                from += self.unmarked_from(group) * GROUP - offset;
                continue;
            }
            let slots = &self.near.0[index..index + (GROUP - offset).min(end - from)];
            if let Some(found) = slots.iter().position(|head| !head.queue().is_empty()) {
                return Some(from + found);
            }
            if slots.len() == GROUP {
                self.marks[group].set(false);
            }
            from += slots.len();
        }
        None
    }

    /// How many groups in a row are unmarked, up to the end of the array.
    fn unmarked_from(&self, group: usize) -> usize {
        let marks = &self.marks[group..];
        let any = |chunk: &[Cell<bool>]| chunk.iter().fold(false, |any, mark| any | mark.get());
        let skipped = 32 * marks.chunks_exact(32).take_while(|chunk| !any(chunk)).count();
        skipped + marks[skipped..].iter().take_while(|mark| !mark.get()).count()
    }

    #[inline(never)]
    fn move_down(&'static self) {
        self.forget_wake();
        for _ in 0..SLICE {
            let Some(node) = self.far.take_ripe(self.near_limit()) else { return };
            self.list_for(node.key()).push_front(node.link());
        }
    }

    /// Walking one cold list waits for memory at every step. Walking the next few slots' lists
    /// together, from both ends, overlaps those waits and leaves their timers in the cache.
    #[inline(always)]
    fn warm(&'static self) {
        if !DEBUG && !before(self.cursor.get(), self.warmed.get()) {
            self.warm_next_slots();
        }
    }

    #[inline(never)]
    fn warm_next_slots(&'static self) {
        self.warmed.set(self.cursor.get().wrapping_add(WARM_SLOTS));
        let mut ends = [(self.slot(0).head(), self.slot(0).head()); WARM_SLOTS];
        for (distance, ends) in ends.iter_mut().enumerate() {
            *ends = (self.slot(distance).head(), self.slot(distance).head());
        }
        let mut open = WARM_SLOTS;
        for _ in 0..WARM_DEPTH {
            let mut kept = 0;
            for index in 0..open {
                let (front, back) = ends[index];
                let (next, prev) = (front.next(), back.prev());
                Node::from_link(next).event().prefetch();
                Node::from_link(prev).event().prefetch();
                ends[kept] = (next, prev);
                kept += usize::from((next != back) & (next != prev));
            }
            open = kept;
        }
    }

    #[inline(always)]
    fn list_for(&'static self, key: Msec) -> Queue {
        if key.wrapping_sub(self.cursor.get()) < NEAR {
            self.mark(self.index_of(key))
        } else {
            self.far.cover(key)
        }
    }

    /// A slot that is about to receive a timer.
    #[inline(always)]
    fn mark(&'static self, index: usize) -> Queue {
        self.marks[index / GROUP].set(true);
        self.near.0[index].queue()
    }

    /// The slot this far after the cursor.
    #[inline(always)]
    fn slot(&'static self, distance: usize) -> Queue {
        self.near.0[self.index_of(self.cursor.get().wrapping_add(distance))].queue()
    }

    #[inline(always)]
    fn index_of(&self, time: Msec) -> usize {
        wrapped(time.wrapping_sub(self.lap.get()))
    }

    #[inline(always)]
    fn set_first(&self, time: Msec) {
        self.first.set(time);
        self.update_room();
        self.forget_wake();
    }

    /// The time is not after `first`.
    #[inline(always)]
    fn step_to(&self, time: Msec) {
        self.cursor.set(time);
        let position = time.wrapping_sub(self.lap.get());
        if position >= NEAR {
            self.lap.set(time.wrapping_sub(position % NEAR));
        }
        self.update_room();
    }

    #[inline(always)]
    fn update_room(&self) {
        let room = NEAR.saturating_sub(self.first.get().wrapping_sub(self.cursor.get()));
        self.from_first.set(room as u32, self.index_of(self.first.get()).min(NEAR - 1) as u32);
    }

    /// The first time beyond the near level.
    #[inline(always)]
    fn near_limit(&self) -> Msec {
        self.cursor.get().wrapping_add(NEAR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_wrap_at_the_end_of_the_ring() {
        assert_eq!([0, NEAR - 1, NEAR, 2 * NEAR - 2].map(wrapped), [0, NEAR - 1, 0, NEAR - 2]);
    }
}
