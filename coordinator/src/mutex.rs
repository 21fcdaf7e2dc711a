//! Locking without the question of poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the term, so a poisoned lock is not held for long.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
