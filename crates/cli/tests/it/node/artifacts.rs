//! Artifacts and their storage, from real containers.
