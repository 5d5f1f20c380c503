//! The time that a worker has spent in each handler.

use super::record::Figure;

/// nginx itself has about 40 handlers, of which one configuration uses a third.
const PLACES: usize = 64;

/// How many places a handler may try, which bounds the cost of one that finds none.
const TRIES: usize = 8;

/// A hash table by address, from which nothing is removed. Workers are forked from one master,
/// so an address means the same in all of them.
#[repr(C)]
pub struct HandlerTimes {
    places: [Place; PLACES],
    /// The time of the handlers that found no place.
    others: Figure,
}

#[repr(C)]
struct Place {
    /// 0 while it is free.
    handler: Figure,
    time: Figure,
}

impl HandlerTimes {
    #[inline]
    pub fn add(&self, handler: usize, time: u64) {
        /// 2^64 over the golden ratio, which spreads near addresses over the top bits.
        const SPREAD: usize = 0x9e37_79b9_7f4a_7c15;

        let first = handler.wrapping_mul(SPREAD) >> (usize::BITS - PLACES.ilog2());
        for index in first..first + TRIES {
            let place = &self.places[index % PLACES];
            match place.handler.get() {
                taken if taken == handler as u64 => {}
                0 => place.handler.set(handler as u64),
                _ => continue,
            }
            return place.time.add(time);
        }
        self.others.add(time);
    }

    /// Every place's handler and time, always in the same order. The others' address is 0.
    pub fn all(&self) -> impl Iterator<Item = (usize, u64)> {
        let placed =
            self.places.iter().map(|place| (place.handler.get() as usize, place.time.get()));
        placed.chain([(0, self.others.get())])
    }
}

#[cfg(test)]
mod tests {
    use super::super::Record;
    use super::*;

    #[test]
    fn the_set_is_bounded_and_loses_no_time() {
        let times = Record::new().handlers;
        for handler in (1..=1000).chain(1..=1000) {
            times.add(16 * handler, handler as u64);
        }
        let placed: Vec<_> = times.all().filter(|&(handler, _)| handler != 0).collect();
        assert_eq!(placed.len(), PLACES);
        assert!(placed.iter().all(|&(handler, time)| time == handler as u64 / 8));
        assert_eq!(times.all().map(|(_, time)| time).sum::<u64>(), 1000 * 1001);
    }
}
