//! The tests that keep arming and cancelling on their short paths.
//!
//! Those paths are bound by how many loads the processor can have in flight, so each test reads
//! one word. A gate that is all zeros lets nothing through.

use std::cell::Cell;
use std::ops::Range;

use crate::nginx::{Msec, before};

/// Two 32-bit numbers in one word.
pub struct Pair(Cell<u64>);

impl Pair {
    pub const fn new() -> Pair {
        Pair(Cell::new(0))
    }

    #[inline(always)]
    pub fn get(&self) -> (u32, u32) {
        // SAFETY: it is a live, aligned word. Were the read not volatile, it would be split.
        let word = unsafe { self.0.as_ptr().read_volatile() };
        (word as u32, (word >> 32) as u32)
    }

    #[inline(always)]
    pub fn set(&self, low: u32, high: u32) {
        self.0.set(u64::from(high) << 32 | u64::from(low));
    }
}

/// Lets through only events that are outside a range of addresses.
pub struct AddressGate(Pair);

/// Pages 16 TiB apart are confused, which only shuts out more.
#[inline(always)]
fn page(address: usize) -> u32 {
    (address >> 12) as u32
}

impl AddressGate {
    pub const fn new() -> AddressGate {
        AddressGate(Pair::new())
    }

    #[inline(always)]
    pub fn passes(&self, address: usize) -> bool {
        let (first, count) = self.0.get();
        page(address).wrapping_sub(first) < count
    }

    #[inline(always)]
    pub fn shut(&self) {
        self.0.set(0, 0);
    }

    #[inline(always)]
    pub fn open_but_for(&self, range: Range<usize>) {
        let pages = u32::try_from((range.end >> 12) - (range.start >> 12) + 1);
        self.0.set(page(range.end).wrapping_add(1), pages.map_or(0, u32::wrapping_neg));
    }
}

/// Lets through only keys that are later than a time. It never lets 0 through, which is the key
/// of a timer that is not armed.
pub struct KeyGate {
    /// The keys that pass are the `1 << WIDTH` after this.
    after: Cell<Msec>,
    time: Cell<Msec>,
}

const WIDTH: u32 = 50;

impl KeyGate {
    pub const fn new() -> KeyGate {
        KeyGate { after: Cell::new(0), time: Cell::new(0) }
    }

    #[inline(always)]
    pub fn passes(&self, key: Msec) -> bool {
        is_soon_after(self.after.get(), key)
    }

    /// The later of `time` and the one last set.
    #[inline(always)]
    pub fn latest(&self, time: Msec) -> Msec {
        if before(time, self.time.get()) { self.time.get() } else { time }
    }

    /// A shut gate is one whose keys are further off than any delay can reach.
    #[inline(always)]
    pub fn set(&self, time: Msec, open: bool) {
        let mut after = time.wrapping_add(if open { 0 } else { 1 << 60 });
        if is_soon_after(after, 0) {
            after = time.wrapping_add(1 << 61);
        }
        self.after.set(after);
        self.time.set(time);
    }
}

#[inline(always)]
fn is_soon_after(time: Msec, key: Msec) -> bool {
    key.wrapping_sub(time).wrapping_sub(1) >> WIDTH == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_gate_shuts_out_the_pages_of_its_range() {
        let gate = AddressGate::new();
        assert!(!gate.passes(0x9000));
        gate.open_but_for(0x2010..0x5010);
        let addresses = [0x1fff, 0x2010, 0x500f, 0x6000];
        assert_eq!(addresses.map(|address| gate.passes(address)), [true, false, false, true]);
    }

    #[test]
    fn a_key_gate_never_passes_zero() {
        let gate = KeyGate::new();
        assert!(!gate.passes(0));
        for time in [100, Msec::MAX - 5, 15 << 60, (15 << 60) - 1] {
            for open in [true, false] {
                gate.set(time, open);
                assert!(!gate.passes(0) && !gate.passes(time));
                assert!(open || !gate.passes(time + 1));
            }
        }
        gate.set(100, true);
        assert!(gate.passes(101));
    }
}
