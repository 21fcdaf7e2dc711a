//! Serves a router on a socket, plain or with TLS.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tokio_util::sync::CancellationToken;

/// For the handshake and for each request's headers, so that idle peers cannot use up our sockets.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long requests may take to finish at shutdown. Watches never would, and their clients reconnect.
const GRACE: Duration = Duration::from_secs(2);

/// A certificate chain and its key, in PEM files. They are read again when they are renewed.
pub struct Tls {
    certificate: PathBuf,
    key: PathBuf,
    modified: Option<SystemTime>,
    acceptor: TlsAcceptor,
}

impl Tls {
    pub fn load(certificate: &Path, key: &Path) -> io::Result<Self> {
        let blame = |file: &Path, cause: &dyn std::fmt::Display| {
            io::Error::other(format!("{}: {cause}", file.display()))
        };
        let modified = modified(certificate);
        let chain = CertificateDer::pem_file_iter(certificate)
            .and_then(Iterator::collect)
            .map_err(|cause| blame(certificate, &cause))?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| blame(key, &cause))?;
        let config = ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
            .map_err(|cause| blame(certificate, &cause))?;
        Ok(Self {
            certificate: certificate.into(),
            key: key.into(),
            modified,
            acceptor: Arc::new(config).into(),
        })
    }

    fn acceptor(&mut self) -> TlsAcceptor {
        if modified(&self.certificate) != self.modified {
            match Self::load(&self.certificate, &self.key) {
                Ok(renewed) => *self = renewed,
                Err(error) => tracing::warn!(%error, "keeping the previous certificate"),
            }
        }
        self.acceptor.clone()
    }
}

fn modified(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

/// Serves until `shutdown`.
pub async fn serve(listener: TcpListener, router: Router, mut tls: Option<Tls>, shutdown: CancellationToken) {
    let mut connections = JoinSet::new();
    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        while connections.try_join_next().is_some() {}
        let socket = match accepted {
            Ok((socket, _)) => socket,
            Err(error) => {
                // Most likely out of file descriptors, which only time mends.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        // Only latency depends on it.
        let _ = socket.set_nodelay(true);
        let (acceptor, router, shutdown) =
            (tls.as_mut().map(Tls::acceptor), router.clone(), shutdown.clone());
        connections.spawn(async move {
            let Some(acceptor) = acceptor else { return converse(socket, router, shutdown).await };
            match tokio::time::timeout(PATIENCE, acceptor.accept(socket)).await {
                Ok(Ok(socket)) => converse(socket, router, shutdown).await,
                Ok(Err(error)) => tracing::debug!(%error, "TLS handshake failed"),
                Err(_) => tracing::debug!("TLS handshake timed out"),
            }
        });
    }
    drop(listener);
    let _ = tokio::time::timeout(GRACE, async { while connections.join_next().await.is_some() {} }).await;
}

async fn converse(
    socket: impl AsyncRead + AsyncWrite + Unpin + 'static,
    router: Router,
    shutdown: CancellationToken,
) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(PATIENCE)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(router));
    let mut connection = std::pin::pin!(connection);
    let ended = match shutdown.run_until_cancelled(connection.as_mut()).await {
        Some(ended) => ended,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "connection ended");
    }
}
