//! Owns shards: feeds the engine, commits and drives pods.
