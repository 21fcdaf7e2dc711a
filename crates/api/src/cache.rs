//! What is kept about the runs that were looked at last.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

/// More runs than people watch at once, and few enough to search in a line.
const CAPACITY: usize = 64;

pub struct Lru<K, V>(Mutex<VecDeque<(K, V)>>);

impl<K, V> Default for Lru<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: PartialEq, V: Clone> Lru<K, V> {
    pub fn get(&self, key: &K) -> Option<V> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let position = entries.iter().position(|(known, _)| known == key)?;
        let entry = entries.remove(position)?;
        let value = entry.1.clone();
        entries.push_front(entry);
        Some(value)
    }

    pub fn put(&self, key: K, value: V) {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|(known, _)| *known != key);
        entries.truncate(CAPACITY - 1);
        entries.push_front((key, value));
    }
}
