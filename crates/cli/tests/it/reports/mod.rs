//! Failures that were reported against Argo Workflows, and the features around them, on a real API server
//! and PostgreSQL. The kubelet is scripted. The reports that need real containers are in `node`.

mod failed_early;
mod fields;
mod turned_away;
