//! Cutting an offered fan-out into ranges.

use std::ops::Range;

/// Even ranges of at most `shard_size` pods, unless one item weighs more. Their number is a multiple of
/// the workers where the items allow, so that no worker idles while the others finish. An offer that fits
/// one shard stays whole: it is one of many, which spread by themselves.
pub fn partition(len: u32, weight: u32, shard_size: u32, workers: usize) -> Vec<Range<u32>> {
    let most_items = (shard_size / weight.max(1)).max(1);
    let needed = u64::from(len.div_ceil(most_items));
    let workers = if needed > 1 { workers.max(1) } else { 1 };
    let count = needed.next_multiple_of(workers as u64).min(len.into());
    let edge = |index: u64| (u64::from(len) * index).div_ceil(count) as u32;
    (0..count).map(|index| edge(index)..edge(index + 1)).collect()
}

/// The pods that a shard will run itself. An item that outweighs a shard is offered in its turn, and its
/// pods count where they land.
pub fn load(items: u32, weight: u32, shard_size: u32) -> u32 {
    if weight > shard_size { 1 } else { items.saturating_mul(weight).max(1) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_cover_every_item_once_and_fit_a_shard() {
        for len in [0, 1, 2, 7, 499, 501, 150_000] {
            for (weight, size, workers) in [(1, 500, 3), (60, 500, 4), (3000, 500, 2), (1, 7, 0), (0, 0, 1)] {
                let ranges = partition(len, weight, size, workers);
                assert!(ranges.iter().cloned().flatten().eq(0..len), "{len} {weight} {size}");
                assert!(ranges.iter().all(|range| range.len() == 1 || range.len() as u32 * weight <= size));
                assert!(ranges.iter().all(|range| !range.is_empty()));
            }
        }
    }

    #[test]
    fn every_worker_gets_as_many_ranges() {
        assert_eq!(partition(600, 1, 500, 3), [0..200, 200..400, 400..600]);
        assert_eq!(partition(2000, 1, 500, 3).len(), 6);
        assert_eq!(partition(150_000, 1, 500, 3).len(), 300);
        assert_eq!(partition(60, 1, 500, 8).len(), 1);
        assert_eq!(partition(2, 400, 500, 8), [0..1, 1..2]);
    }
}
