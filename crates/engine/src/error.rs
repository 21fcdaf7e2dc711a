//! Why a call of a template cannot go on. Its node ends in Error, with this as its message.

use tiphys_lang::expr::ExprError;
use tiphys_lang::tags::TagError;
use tiphys_lang::when::WhenError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tag(#[from] TagError),
    #[error(transparent)]
    Expression(#[from] ExprError),
    #[error(transparent)]
    When(#[from] WhenError),
    /// An input that has no argument, value or default.
    #[error("{0} was not supplied")]
    NotSupplied(String),
    /// The manifest names a template, an output, a volume or a key that does not exist.
    #[error("{0}")]
    NotFound(String),
    /// A value that Argo would not take either, which only shows once its tags are substituted.
    #[error("{0}")]
    Invalid(String),
    /// One of the limits in `docs/reference.md`.
    #[error("{0}")]
    PastLimit(String),
    /// The worker has refused a read for good.
    #[error("{0}")]
    Refused(String),
    /// The whole run ends in Error, for this reason.
    #[error("{0}")]
    Broken(String),
    /// The rows do not fit the plan, which is a fault of ours.
    #[error("{0}")]
    Internal(&'static str),
    #[error("{field}: {cause}")]
    InField { field: String, cause: Box<Error> },
}

/// Names the field of the manifest that an error is about.
pub(crate) trait InField<T> {
    fn in_field(self, field: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<Error>> InField<T> for Result<T, E> {
    fn in_field(self, field: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::InField { field: field.to_string(), cause: Box::new(cause.into()) })
    }
}

impl Error {
    pub(crate) fn invalid(cause: impl std::fmt::Display) -> Self {
        Self::Invalid(cause.to_string())
    }
}
