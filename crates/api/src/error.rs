//! Failed requests, as Argo Server reports them: the argo CLI goes by the gRPC code, and Hera by the status.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::types::Problem;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    AlreadyExists,
    /// Somebody else changed the object first.
    Conflict,
    /// The executor's attempt is over.
    Gone,
    TooLarge,
    /// The caller, or everybody together, has as many streams as they may.
    TooMany,
    Internal,
    Unimplemented,
    Unavailable,
    /// The action is stored, and has not taken effect yet.
    Late,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into() }
    }

    fn numbers(self) -> (u8, StatusCode) {
        match self {
            Self::Invalid => (3, StatusCode::BAD_REQUEST),
            Self::Unauthenticated => (16, StatusCode::UNAUTHORIZED),
            Self::Forbidden => (7, StatusCode::FORBIDDEN),
            Self::NotFound => (5, StatusCode::NOT_FOUND),
            Self::AlreadyExists => (6, StatusCode::CONFLICT),
            Self::Conflict => (10, StatusCode::CONFLICT),
            Self::Gone => (9, StatusCode::GONE),
            Self::TooLarge => (8, StatusCode::PAYLOAD_TOO_LARGE),
            Self::TooMany => (8, StatusCode::TOO_MANY_REQUESTS),
            Self::Internal => (13, StatusCode::INTERNAL_SERVER_ERROR),
            Self::Unimplemented => (12, StatusCode::NOT_IMPLEMENTED),
            Self::Unavailable => (14, StatusCode::SERVICE_UNAVAILABLE),
            Self::Late => (4, StatusCode::GATEWAY_TIMEOUT),
        }
    }
}

pub fn invalid(message: String) -> Error {
    Code::Invalid.because(message)
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (code, status) = self.code.numbers();
        let mut response = (status, Json(Problem { code, message: self.message })).into_response();
        if self.code == Code::Unauthenticated {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl From<tiphys_cluster::Error> for Error {
    fn from(error: tiphys_cluster::Error) -> Self {
        use tiphys_cluster::Error::*;
        match error {
            NotFound(message) => Code::NotFound.because(message),
            AlreadyExists(message) => Code::AlreadyExists.because(message),
            Conflict(message) => Code::Conflict.because(message),
            Quota(message) => Code::Forbidden.because(message),
            Rejected(message) if message.contains(" is forbidden: ") => Code::Forbidden.because(message),
            Rejected(message) => Code::Invalid.because(message),
            Unavailable(message) => {
                Code::Unavailable.because(format!("Kubernetes is unavailable: {message}"))
            }
            InDoubt(message) => Code::Unavailable
                .because(format!("Kubernetes did not confirm the change, which may have landed: {message}")),
        }
    }
}

/// The cause of an outage names hosts and users of the database, so it goes to the log and not to the caller.
impl From<tiphys_store::Error> for Error {
    fn from(error: tiphys_store::Error) -> Self {
        tracing::warn!(%error, "a request could not use the database");
        match error {
            tiphys_store::Error::InDoubt(_) => {
                Code::Unavailable.because("the database did not confirm the change, which may have landed")
            }
            tiphys_store::Error::Unavailable(_) => Code::Unavailable.because("the database is unavailable"),
            other => Code::Internal.because(other.to_string()),
        }
    }
}
