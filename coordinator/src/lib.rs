//! Admission, partitioning, placement, permits, the barrier, status and cron.
