//! Pods and objects, and their Kubernetes implementation.
