//! `/metrics`, `/healthz` and `/readyz`.
//!
//! Metrics name every namespace's locks, crons and large runs, and workflows put what they like into their
//! own. Any pod can reach the port, so they take a token. It is ours and not Kubernetes', so that they can be
//! read while the API server is in trouble.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use subtle::ConstantTimeEq;
use tiphys_api::Tls;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// From a fast commit to a slow workflow.
const SECONDS: [f64; 17] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 1800.0,
    14400.0,
];
/// Those that Argo gives a workflow's seconds, since dashboards name them.
const ARGOS: [f64; 15] =
    [0.0, 5.0, 10.0, 25.0, 50.0, 75.0, 100.0, 250.0, 500.0, 750.0, 1000.0, 2500.0, 5000.0, 7500.0, 10000.0];
/// For the rest, which count rows, pods and the like.
const SIZES: [f64; 8] = [1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16384.0];
/// Samples pile up until the next scrape or upkeep.
const UPKEEP: Duration = Duration::from_secs(5);

const REFUSAL: &str =
    "/metrics needs the bearer token of the Secret tiphys-metrics, or --metrics-readers anyone\n";

/// Who may read `/metrics`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Readers {
    Token,
    Anyone,
}

impl Readers {
    pub fn default_at(address: SocketAddr) -> Self {
        if address.ip().to_canonical().is_loopback() { Self::Anyone } else { Self::Token }
    }

    fn admit(self, headers: &HeaderMap, token: Option<&String>) -> bool {
        let given = tiphys_api::bearer_token(headers);
        self == Self::Anyone
            || given.zip(token).is_some_and(|(given, token)| given.as_bytes().ct_eq(token.as_bytes()).into())
    }
}

/// Installs the recorder, and answers for as long as the process lives: through its shutdown too.
/// `token` is set once the database has been reached. `more` renders the metrics that do not go through the
/// recorder.
pub fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    readers: Readers,
    token: Arc<OnceLock<String>>,
    ready: Arc<AtomicBool>,
    more: fn() -> String,
) -> Result<()> {
    let runtime = Matcher::Full(tiphys_coordinator::metrics::ARGO_TEMPLATE_RUNTIME.into());
    let builder = PrometheusBuilder::new().set_buckets(&SIZES)?.set_buckets_for_metric(runtime, &ARGOS)?;
    let recorder =
        builder.set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &SECONDS)?.install_recorder()?;
    metrics::describe_gauge!("tiphys_build_info", "Always 1. Its label is the version of Tiphys.");
    metrics::gauge!("tiphys_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);

    let scraped = recorder.clone();
    let metrics = async move |headers: HeaderMap| {
        if !readers.admit(&headers, token.get()) {
            return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], REFUSAL)
                .into_response();
        }
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], scraped.render() + &more()).into_response()
    };
    let readiness = async move || match ready.load(Ordering::Relaxed) {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    };
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness));
    tokio::spawn(tiphys_api::serve(listener, router, tls, CancellationToken::new()));
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP).await;
            recorder.run_upkeep();
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn off_loopback_only_the_token_reads_metrics() {
        let token = String::from("secret");
        for (address, given, token, expected) in [
            ("127.0.0.1:1", "", None, true),
            ("[::1]:1", "", Some(&token), true),
            ("0.0.0.0:1", "Bearer secret", Some(&token), true),
            ("0.0.0.0:1", "Bearer secre", Some(&token), false),
            ("0.0.0.0:1", "", Some(&token), false),
            ("[::]:1", "", None, false),
            ("[::]:1", "Bearer secret", None, false),
        ] {
            let headers = HeaderMap::from_iter([(header::AUTHORIZATION, given.parse().unwrap())]);
            let readers = Readers::default_at(address.parse().unwrap());
            assert_eq!(readers.admit(&headers, token), expected, "{address} {given}");
        }
    }
}
