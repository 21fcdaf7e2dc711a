//! What can go wrong, by what the caller does next.

use crate::Refusal;

pub(crate) const TLS_ADVICE: &str = "Off loopback, a database must speak TLS with a certificate for its host's name, \
    unless its URL has another sslmode. Give a private authority's certificate as ca.crt in the Secret \
    tiphys-database, or as sslrootcert=FILE in the URL. To do without, add sslmode=require (not verified) or \
    sslmode=disable (not encrypted)";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The slot or the leadership has a later epoch. Stop acting on it.
    #[error("another process has taken over")]
    Fenced,
    /// The row has changed since it was read, or exists already. Read it again.
    #[error("the row was changed by someone else")]
    Conflict,
    /// The write may have landed, or may yet. Trust nothing in memory, and read again.
    #[error("the database did not confirm a write: {0}")]
    InDoubt(String),
    /// Nothing was written. Try again later.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    /// This value can never be stored or read. Fail the workflow that it belongs to.
    #[error("bad data: {0}")]
    Data(String),
    /// Only from connecting: waiting will not help, and an operator has to act.
    #[error("{0}")]
    Setup(String),
}

impl Error {
    /// Whether time alone may cure it.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::InDoubt(_) | Self::Unavailable(_))
    }

    /// For a statement that commits: without an answer, it may have.
    pub(crate) fn doubted(self) -> Self {
        match self {
            Self::Unavailable(cause) => Self::InDoubt(cause),
            definite => definite,
        }
    }
}

/// Whatever is not known to be the data's fault is an outage, since an outage fails no workflow.
impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        const SQLITE_TOOBIG: &str = "18";
        match &error {
            sqlx::Error::Database(cause) if cause.is_unique_violation() => Self::Conflict,
            sqlx::Error::Database(cause) if Refusal::of(&error).is_some() => {
                Self::Unavailable(cause.message().into())
            }
            sqlx::Error::Database(cause) => {
                let code = cause.code().unwrap_or_default();
                // SQLSTATE classes: cardinality violation, data exception and program limit exceeded.
                let refused = code.len() == 5 && matches!(code.get(..2), Some("21" | "22" | "54"));
                if refused || code == SQLITE_TOOBIG || cause.is_check_violation() {
                    Self::Data(cause.message().into())
                } else {
                    Self::Unavailable(cause.message().into())
                }
            }
            sqlx::Error::Encode(_) | sqlx::Error::ColumnDecode { .. } => Self::Data(error.to_string()),
            _ if is_about_tls(&error) => Self::Unavailable(format!("{error}. {TLS_ADVICE}")),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

/// A certificate that is refused comes as an I/O error, which only its words tell from others.
fn is_about_tls(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Tls(_) => true,
        sqlx::Error::Io(cause) => cause.to_string().contains("certificate"),
        _ => false,
    }
}
