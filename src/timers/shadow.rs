//! A number for each place in memory where an event can start, for the [`super::ledger`].
//!
//! It is an array that mirrors the address space at a sixteenth of its size, so one look-up takes
//! constant time and all of a pool's are next to each other. Only the pages that are written to
//! take memory.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use crate::nginx::sys::ngx_event_t;

/// The bytes that share a cell. Two events that start in one cell overlap.
const CELL: usize = 64;
/// The cells that are allocated together.
const REGION: usize = 1 << 18;

const _: () = assert!(size_of::<ngx_event_t>() >= CELL);

pub type Cell = Option<NonZeroU32>;

pub struct Shadow(HashMap<usize, Box<[Cell]>, FxBuildHasher>);

impl Shadow {
    pub const fn new() -> Shadow {
        Shadow(HashMap::with_hasher(FxBuildHasher))
    }

    #[inline(always)]
    pub fn cell(&mut self, address: usize) -> &mut Cell {
        let cell = address / CELL;
        &mut self.0.entry(cell / REGION).or_insert_with(new_region)[cell % REGION]
    }

    /// The numbers in every cell that the addresses touch.
    pub fn within(&self, addresses: Range<usize>) -> impl Iterator<Item = NonZeroU32> {
        let (start, end) = (addresses.start / CELL, addresses.end.div_ceil(CELL));
        (start / REGION..end.div_ceil(REGION))
            .filter_map(move |region| {
                let base = region * REGION;
                Some(&self.0.get(&region)?[start.saturating_sub(base)..REGION.min(end - base)])
            })
            // Nearly always all are empty, which this finds with vector instructions.
            .filter(|cells| cells.iter().fold(0, |any, cell| any | cell.map_or(0, u32::from)) != 0)
            .flat_map(|cells| cells.iter().flatten().copied())
    }
}

#[cold]
fn new_region() -> Box<[Cell]> {
    vec![None; REGION].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_finds_the_cells_that_it_touches_in_every_region() {
        let edge = 3 * REGION * CELL;
        let mut shadow = Shadow::new();
        for (number, address) in (1..).zip([edge - 65, edge - 1, edge, edge + 64, 2 * edge]) {
            *shadow.cell(address) = NonZeroU32::new(number);
        }
        let within = |range| shadow.within(range).map(u32::from).collect::<Vec<_>>();
        assert_eq!(within(edge - 64..edge + 64), [2, 3]);
        assert_eq!(within(edge - 65..edge), [1, 2]);
        assert_eq!(within(edge + 64..2 * edge + 1), [4, 5]);
        assert!(within(0..0).is_empty());
    }
}
