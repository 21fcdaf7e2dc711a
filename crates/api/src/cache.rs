//! A cache that is bounded in bytes, and forgets first what was used longest ago.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::{Mutex, PoisonError};

use serde::Serialize;

/// What keeping any entry costs.
const ENTRY_BYTES: usize = 256;
/// Parsed JSON takes about this many times its text.
const PARSED_FACTOR: usize = 10;

pub struct Lru<K, V> {
    budget: usize,
    entries: Mutex<Entries<K, V>>,
}

struct Entries<K, V> {
    by_key: HashMap<K, Entry<V>>,
    by_use: BTreeMap<u64, K>,
    uses: u64,
    bytes: usize,
}

struct Entry<V> {
    value: V,
    bytes: usize,
    used: u64,
}

impl<K: Clone + Eq + Hash, V: Clone> Lru<K, V> {
    pub fn new(budget: usize) -> Self {
        let entries = Entries { by_key: HashMap::new(), by_use: BTreeMap::new(), uses: 0, bytes: 0 };
        Self { budget, entries: entries.into() }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let Entries { by_key, by_use, uses, .. } =
            &mut *self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = by_key.get_mut(key)?;
        let key = by_use.remove(&entry.used)?;
        *uses += 1;
        entry.used = *uses;
        by_use.insert(entry.used, key);
        Some(entry.value.clone())
    }

    /// The newest entry stays even if it passes the budget alone, since it is in use.
    pub fn put(&self, key: K, value: V, size: usize) {
        let Entries { by_key, by_use, uses, bytes } =
            &mut *self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(old) = by_key.remove(&key) {
            by_use.remove(&old.used);
            *bytes -= old.bytes;
        }
        *uses += 1;
        let entry = Entry { value, bytes: size + ENTRY_BYTES, used: *uses };
        *bytes += entry.bytes;
        while *bytes > self.budget
            && let Some((_, oldest)) = by_use.pop_first()
        {
            *bytes -= by_key.remove(&oldest).map_or(0, |old| old.bytes);
        }
        by_use.insert(entry.used, key.clone());
        by_key.insert(key, entry);
    }
}

/// The length of a value's JSON.
pub fn json_bytes(value: &impl Serialize) -> usize {
    struct Counter(usize);

    impl std::io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    let mut counter = Counter(0);
    // What cannot be written whole counts as far as it can.
    let _ = serde_json::to_writer(&mut counter, value);
    counter.0
}

/// An estimate of the memory that a value takes.
pub fn parsed_bytes(value: &impl Serialize) -> usize {
    PARSED_FACTOR * json_bytes(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_used_make_room_by_their_bytes() {
        let cache = Lru::new(3 * (1000 + ENTRY_BYTES));
        let kept = || {
            ["a", "b", "c", "d", "huge"]
                .into_iter()
                .filter(|key| cache.get(key).is_some())
                .collect::<String>()
        };
        ["a", "b", "b", "c"].into_iter().for_each(|key| cache.put(key, (), 1000));
        cache.get(&"a");
        cache.put("d", (), 1000);
        assert_eq!(kept(), "acd");
        cache.put("huge", (), 1 << 20);
        assert_eq!(kept(), "huge");
    }
}
