//! Ids and persisted records.
