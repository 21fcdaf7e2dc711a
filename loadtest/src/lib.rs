//! A test cluster, a scripted kubelet, faults, the checker of the promises, and benchmarks.
