//! The shard state machine, the pod builder and the Argo view.
