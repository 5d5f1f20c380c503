//! Which of a wheel's lists are open.
#![forbid(unsafe_code)]

use std::cell::Cell;

/// One bit for each list, under a summary with one bit for each word that is not zero.
pub struct Bitmap {
    summary: [Cell<u64>; Bitmap::BITS / 64 / 64],
    words: [Cell<u64>; Bitmap::BITS / 64],
}

impl Bitmap {
    pub const BITS: usize = 33 * 64 * 64;

    pub const fn new() -> Bitmap {
        Bitmap {
            summary: [const { Cell::new(0) }; Bitmap::BITS / 64 / 64],
            words: [const { Cell::new(0) }; Bitmap::BITS / 64],
        }
    }

    #[inline]
    pub fn has(&self, bit: usize) -> bool {
        self.words[bit / 64].get() >> (bit % 64) & 1 != 0
    }

    /// Whether the next few bits are all set, as far as the end of this one's word.
    #[inline]
    pub fn is_full_after(&self, bit: usize) -> bool {
        !self.words[bit / 64].get() >> (bit % 64) & 0xf == 0
    }

    #[inline]
    pub fn set(&self, bit: usize) {
        for (cells, bit) in [(&self.words[..], bit), (&self.summary[..], bit / 64)] {
            cells[bit / 64].set(cells[bit / 64].get() | 1 << (bit % 64));
        }
    }

    #[inline]
    pub fn clear(&self, bit: usize) {
        let (word, summary) = (&self.words[bit / 64], &self.summary[bit / 64 / 64]);
        word.set(word.get() & !(1 << (bit % 64)));
        if word.get() == 0 {
            summary.set(summary.get() & !(1 << (bit / 64 % 64)));
        }
    }

    /// The first bit that is set in `from..end`.
    #[inline]
    pub fn next(&self, mut from: usize, end: usize) -> Option<usize> {
        while from < end {
            let rest = self.words[from / 64].get() >> (from % 64);
            if rest != 0 {
                return Some(from + rest.trailing_zeros() as usize).filter(|&bit| bit < end);
            }
            let word = from / 64 + 1;
            let later_words = self.summary[word / 64].get() >> (word % 64);
            from = 64 * (word + (later_words.trailing_zeros() as usize).min(64 - word % 64));
        }
        None
    }

    /// The bits that are set in `from..end`. The one just yielded may be cleared.
    pub fn within(&self, from: usize, end: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.next(from, end), move |&bit| self.next(bit + 1, end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bitmap_finds_bits_across_words_and_summaries() {
        let (bitmap, bits) = (Bitmap::new(), [0, 63, 64, 4095, 4096, 70_000, 132_096]);
        bits.iter().for_each(|&bit| bitmap.set(bit));
        assert_eq!(bitmap.within(0, 132_097).collect::<Vec<_>>(), bits);
        bitmap.clear(4096);
        assert_eq!(bitmap.next(4096, 70_000), None);
        assert_eq!(bitmap.next(4096, 70_001), Some(70_000));
    }
}
