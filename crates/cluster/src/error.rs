//! Why a request failed, told apart by what the caller does next.

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each variant holds the server's own words, fit for a node's message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The server, not a cache, says that the object does not exist.
    #[error("{0}")]
    NotFound(String),
    /// A create found the name in use.
    #[error("{0}")]
    AlreadyExists(String),
    /// The object has another UID or `resourceVersion` than the request named. Read it again.
    #[error("{0}")]
    Conflict(String),
    /// The request itself is refused, and would be again: invalid, too large, denied by an admission
    /// policy, or in a namespace that is gone or terminating.
    #[error("{0}")]
    Rejected(String),
    /// A ResourceQuota is used up. Nothing was written: wait, visibly.
    #[error("{0}")]
    Quota(String),
    /// Nothing was written, and the same request may pass later: throttled, unreachable, an admission
    /// webhook that is down, or our own credentials or rights at fault. A read is never in doubt, only this.
    #[error("{0}")]
    Unavailable(String),
    /// The write may have landed, or may yet. Look before trying again.
    #[error("{0}")]
    InDoubt(String),
}

impl Error {
    /// Whether waiting can help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Quota(_) | Self::Unavailable(_) | Self::InDoubt(_))
    }

    /// A word for logs and metric labels.
    pub fn label(&self) -> &'static str {
        match self {
            Self::NotFound(_) => "not_found",
            Self::AlreadyExists(_) => "already_exists",
            Self::Conflict(_) => "conflict",
            Self::Rejected(_) => "rejected",
            Self::Quota(_) => "quota",
            Self::Unavailable(_) => "unavailable",
            Self::InDoubt(_) => "in_doubt",
        }
    }
}

/// Turns [`Error::NotFound`] into `None`.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NotFound(_)) => Ok(None),
        other => other.map(Some),
    }
}
