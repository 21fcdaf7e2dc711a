//! Why a leader's task must try again. None of it is a workflow's fault.

pub(crate) type Result<T, E = Trouble> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Trouble {
    #[error(transparent)]
    Store(#[from] tiphys_store::Error),
    #[error("the API server: {0}")]
    Cluster(#[from] tiphys_cluster::Error),
    /// The order may have taken effect all the same.
    #[error("the mailbox is being reloaded")]
    Desk,
}
