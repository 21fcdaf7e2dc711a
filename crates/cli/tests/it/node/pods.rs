//! Pods that others add to, restrict or kill.
