//! Decides what a failure says about a request's fate.
//!
//! `Rejected` fails a step and `NotFound` loses one, so both need the API server's own clear word.
//! Whatever is unclear waits.

use std::error::Error as _;

use serde::Deserialize;

use super::request::Verb;
use crate::Error;

/// A refused update may quote the whole object, and these words end up in statuses.
const MESSAGE_LIMIT: usize = 1024;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub code: u16,
    kind: String,
    reason: String,
    message: String,
    details: Details,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Details {
    name: String,
    causes: Vec<Cause>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
    field: String,
}

impl Status {
    /// The body may be anything, since a proxy may have answered.
    pub fn read(code: u16, body: &[u8]) -> Self {
        match serde_json::from_slice::<Self>(body) {
            Ok(status) if status.kind == "Status" => Self { code, ..status },
            _ => {
                let message = format!("HTTP {code}: {}", String::from_utf8_lossy(body).trim());
                Self { code, message, ..Self::default() }
            }
        }
    }

    /// Whether a watch cannot resume from the version that it asked for.
    pub fn needs_list(&self) -> bool {
        self.code == 410 || self.details.causes.iter().any(|cause| cause.reason == "ResourceVersionTooLarge")
    }

    fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.message.contains(phrase))
    }
}

/// `as_caller`: the credentials were a caller's, so a lack of rights is an answer and not our trouble.
pub fn refusal(verb: Verb, status: &Status, as_caller: bool) -> Error {
    let message = status.message[..status.message.floor_char_boundary(MESSAGE_LIMIT)].to_owned();
    let creating = matches!(verb, Verb::Create | Verb::Review);
    let other_uid = || {
        status.details.causes.iter().any(|cause| cause.field == "metadata.uid")
            || status.says(&["metadata.uid: Invalid value"])
    };
    match status.code {
        408 => verb.lost(message),
        300..500 if status.kind.is_empty() => Error::Unavailable(message),
        401 if as_caller => Error::Rejected(UNAUTHORIZED.into()),
        403 if status.says(&["exceeded quota", "status unknown for quota"]) => Error::Quota(message),
        403 if status.says(&["not yet ready to handle request", "caches not synchronized"]) => {
            Error::Unavailable(message)
        }
        // A controller makes it a moment after the namespace.
        403 if status.says(&[r#"serviceaccount "default" not found"#]) => Error::Unavailable(message),
        403 if !as_caller && status.says(&["is forbidden: User \""]) => Error::Unavailable(message),
        // With no name it is the resource that is missing, as when the CRDs are not installed.
        404 if status.details.name.is_empty() => Error::Unavailable(message),
        404 if creating => Error::Rejected(message),
        404 => Error::NotFound(message),
        409 if status.reason == "AlreadyExists" => Error::AlreadyExists(message),
        // Creates race to update their ResourceQuota.
        409 if creating => Error::Unavailable(message),
        _ if status.code == 409 || status.needs_list() => Error::Conflict(message),
        422 if !creating && other_uid() => Error::Conflict(message),
        400 | 403 | 413 | 422 => Error::Rejected(message),
        300..500 => Error::Unavailable(message),
        // Admission comes before storage.
        _ if status.says(&["failed calling webhook", "admission webhook"]) => Error::Unavailable(message),
        _ if status.says(&["request is too large", "message larger than max"]) => Error::Rejected(message),
        _ => verb.lost(message),
    }
}

/// The message of the `Rejected` that a caller's bad token gets.
pub const UNAUTHORIZED: &str = "Unauthorized";

pub fn transport(verb: Verb, error: &kube::Error) -> Error {
    let mut cause = error.source().unwrap_or(error);
    // hyper-util's words for a connection that was never made. Should they change, we only doubt more.
    let unsent = matches!(error, kube::Error::Auth(_)) || cause.to_string() == "client error (Connect)";
    while let Some(source) = cause.source() {
        cause = source;
    }
    if unsent {
        Error::Unavailable(format!("cannot reach the API server: {cause}"))
    } else {
        verb.lost(format!("the connection to the API server broke: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn label(verb: Verb, code: u16, message: &str) -> &'static str {
        let body = json!({"kind": "Status", "message": message}).to_string();
        refusal(verb, &Status::read(code, body.as_bytes()), false).label()
    }

    #[test]
    fn only_a_definite_refusal_rejects_a_pod() {
        for (code, message, expected) in [
            (403, r#"pods "a" is forbidden: exceeded quota: q, requested: pods=1"#, "quota"),
            (403, r#"pods "a" is forbidden: failed quota: q: must specify limits.cpu"#, "rejected"),
            (403, r#"pods "a" is forbidden: violates PodSecurity "restricted:latest""#, "rejected"),
            (403, r#"pods is forbidden: User "tiphys" cannot create resource "pods""#, "unavailable"),
            (400, r#"admission webhook "policy" denied the request: no"#, "rejected"),
            (409, r#"Operation cannot be fulfilled on resourcequotas "q""#, "unavailable"),
            (401, "Unauthorized", "unavailable"),
            (429, "Too many requests", "unavailable"),
            (500, r#"Internal error occurred: failed calling webhook "x""#, "unavailable"),
            (500, "etcdserver: request is too large", "rejected"),
            (500, "etcdserver: leader changed", "in_doubt"),
            (504, "Timeout: request did not complete", "in_doubt"),
        ] {
            assert_eq!(label(Verb::Create, code, message), expected, "{message}");
        }
        assert_eq!(label(Verb::Get, 504, "Timeout"), "unavailable");
    }

    #[test]
    fn a_proxys_page_proves_nothing() {
        for code in [400, 403, 404] {
            let status = Status::read(code, b"<html>No such route</html>");
            assert_eq!(refusal(Verb::Get, &status, false).label(), "unavailable");
        }
        assert_eq!(refusal(Verb::Create, &Status::read(502, b""), false).label(), "in_doubt");
    }
}
