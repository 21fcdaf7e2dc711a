//! SplitMix64. It is ours so that a seed that found a bug replays it whatever a dependency changes.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Rng(pub u64);

impl Rng {
    /// The same text always gives the same numbers.
    pub fn of(text: &str) -> Self {
        text.bytes().fold(Self(0), |mut rng, byte| Self(rng.next() ^ u64::from(byte)))
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// A stream of its own, so that one part's draws do not shift another's.
    pub fn fork(&mut self) -> Self {
        Self(self.next())
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    pub fn millis(&mut self, most: usize) -> Duration {
        Duration::from_millis(1 + self.below(most) as u64)
    }
}
