//! Choices drawn from a string of bytes, so that a seeded test and a fuzzer drive the same code.

use std::cell::Cell;

pub struct Dice {
    bytes: Vec<u8>,
    used: Cell<usize>,
}

impl Dice {
    pub fn new(bytes: &[u8]) -> Dice {
        Dice { bytes: bytes.to_vec(), used: Cell::new(0) }
    }

    pub fn is_spent(&self) -> bool {
        self.used.get() >= self.bytes.len()
    }

    /// A number below `bound`; 0 once the bytes are spent.
    pub fn below(&self, bound: usize) -> usize {
        let count = (usize::BITS - (bound - 1).leading_zeros()).div_ceil(8) as usize;
        let start = self.used.replace(self.used.get() + count);
        let bytes = self.bytes.iter().skip(start).take(count);
        bytes.fold(0, |value, &byte| value << 8 | usize::from(byte)) % bound
    }

    pub fn one_in(&self, n: usize) -> bool {
        self.below(n) == n - 1
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A length of time from any of the wheel's levels, often at the edge of one.
    pub fn span(&self) -> usize {
        /// For the timeouts' wheels and the ticks': a bucket, the near level, and a lap of buckets.
        const WHEELS: [[usize; 3]; 2] = [[1 << 15, 1 << 17, 1 << 25], [1 << 10, 1 << 12, 1 << 20]];
        let [bucket, near, lap] = self.pick(&WHEELS);
        match self.below(10) {
            0 => self.below(3),
            1 | 2 => self.below(40),
            3 => 280 + self.below(40),
            4 => self.pick(&[60_000, 75_000]),
            5 => self.below(2 * near),
            6 => {
                let edges = [bucket, near - bucket, near, lap, 2 * lap, lap + near, 1 << 30];
                self.pick(&edges) - 2 + self.below(5)
            }
            7 => self.below(3 * lap),
            8 => 3_600_000,
            _ => self.below(1 << 36),
        }
    }
}
