//! The gRPC contract between coordinator and workers, and the settings on which both ends must agree.

use std::time::Duration;

use tiphys_model::mail::{ToCoordinator, ToShard};
use tiphys_model::{Epoch, RunId, ShardId, Slot};
use tonic::metadata::MetadataMap;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};

pub mod v1 {
    tonic::include_proto!("tiphys.v1");
}

/// Raised when one end starts to rely on something that older ones do not do.
pub const CONTRACT: u32 = 1;
/// The oldest contract that this release still works with.
pub const OLDEST_CONTRACT: u32 = 1;
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// Together these find a silent peer within seven seconds.
const PING_EVERY: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A server with keepalive on. `tls` is a certificate chain and its key, as PEM.
pub fn server(tls: Option<(&[u8], &[u8])>) -> Result<Server, tonic::transport::Error> {
    let server = Server::builder()
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_TIMEOUT));
    match tls {
        Some((chain, key)) => {
            server.tls_config(ServerTlsConfig::new().identity(Identity::from_pem(chain, key)))
        }
        None => Ok(server),
    }
}

/// The way to a leader, with keepalive on. An `https` URL is trusted if the PEM `authority` signed it.
pub fn endpoint(url: &str, authority: Option<&[u8]>) -> Result<Endpoint, tonic::transport::Error> {
    let endpoint = Endpoint::from_shared(url.to_owned())?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true);
    match authority {
        Some(pem) => endpoint.tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem))),
        None => Ok(endpoint),
    }
}

/// A request that carries the database's secret.
pub fn authorized<T>(message: T, secret: &str) -> Result<Request<T>, Status> {
    let mut value: tonic::metadata::AsciiMetadataValue =
        format!("Bearer {secret}").parse().map_err(|_| Status::internal("the secret is not ASCII"))?;
    value.set_sensitive(true);
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", value);
    Ok(request)
}

/// Refuses a peer without the secret, in a time that does not tell how much of it was right.
pub fn authenticate(metadata: &MetadataMap, secret: &str) -> Result<(), Status> {
    let given = metadata.get("authorization").and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    let given = given.unwrap_or_default();
    let difference =
        given.iter().zip(secret.as_bytes()).fold(0, |sum, (a, b)| std::hint::black_box(sum | a ^ b));
    if given.len() == secret.len() && difference == 0 {
        Ok(())
    } else {
        Err(Status::unauthenticated("the secret is not this database's"))
    }
}

impl v1::Hello {
    pub fn new(worker: &str) -> Self {
        Self { worker: worker.into(), contract: CONTRACT, version: env!("CARGO_PKG_VERSION").into() }
    }

    /// Refuses a worker that is too old. A newer one knows our contract and keeps to it.
    pub fn check(&self) -> Result<(), Status> {
        if self.contract >= OLDEST_CONTRACT {
            return Ok(());
        }
        let contract = self.contract;
        Err(Status::failed_precondition(format!(
            "the worker speaks contract {contract}, and this coordinator needs {OLDEST_CONTRACT}: upgrade it"
        )))
    }
}

impl v1::Lease {
    pub fn new(slot: Slot, epoch: Epoch) -> Self {
        Self { slot: slot.0.into(), epoch: epoch.0 }
    }

    /// `None` if there can be no such slot.
    pub fn parts(&self) -> Option<(Slot, Epoch)> {
        Some((Slot(self.slot.try_into().ok()?), Epoch(self.epoch)))
    }
}

impl v1::ShardMail {
    pub fn new(shard: ShardId, slot: Slot, kind: v1::MailKind) -> Self {
        Self { shard: shard.0, slot: slot.0.into(), kind: kind.into(), run: 0 }
    }

    pub fn of_run(self, run: RunId) -> Self {
        Self { run: run.0, ..self }
    }

    /// `None` if there can be no such slot.
    pub fn parts(&self) -> Option<(ShardId, Slot)> {
        Some((ShardId(self.shard), Slot(self.slot.try_into().ok()?)))
    }
}

impl From<&ToShard> for v1::MailKind {
    fn from(letter: &ToShard) -> Self {
        match letter {
            ToShard::Start => Self::Start,
            ToShard::Grant { .. } | ToShard::Deny { .. } => Self::Grant,
            ToShard::Report { .. } => Self::Report,
            _ => Self::Command,
        }
    }
}

impl From<&ToCoordinator> for v1::MailKind {
    fn from(letter: &ToCoordinator) -> Self {
        match letter {
            ToCoordinator::Offer(_) => Self::Offer,
            ToCoordinator::Permits(_) => Self::Permits,
            ToCoordinator::Wrecked | ToCoordinator::Sealed => Self::Sealed,
            _ => Self::Command,
        }
    }
}

impl From<v1::up::Message> for v1::Up {
    fn from(message: v1::up::Message) -> Self {
        Self { message: Some(message) }
    }
}

impl From<v1::down::Message> for v1::Down {
    fn from(message: v1::down::Message) -> Self {
        Self { message: Some(message) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_secret_is_accepted() {
        let offer = |secret| authenticate(authorized((), secret).unwrap().metadata(), "abcd").is_ok();
        assert_eq!(["abcd", "abc", "abcde", "abce", ""].map(offer), [true, false, false, false, false]);
        assert!(authenticate(&MetadataMap::new(), "abcd").is_err());
    }

    #[test]
    fn a_worker_that_is_too_old_is_refused_and_a_newer_one_is_not() {
        let hello = |contract| v1::Hello { contract, ..v1::Hello::new("w") }.check().is_ok();
        assert_eq!([OLDEST_CONTRACT - 1, CONTRACT, CONTRACT + 1].map(hello), [false, true, true]);
    }
}
