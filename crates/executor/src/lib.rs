//! The static program inside a pod.
