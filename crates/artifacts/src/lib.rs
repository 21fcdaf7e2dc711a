//! Object storage, for the executor, artifact GC and archived logs.
