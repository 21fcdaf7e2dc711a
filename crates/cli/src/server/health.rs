//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use tiphys_api::Tls;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// From a fast commit to a slow workflow.
const SECONDS: [f64; 17] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 1800.0,
    14400.0,
];
/// For the rest, which count rows, pods and the like.
const SIZES: [f64; 8] = [1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16384.0];
/// Samples pile up until the next scrape or upkeep.
const UPKEEP: Duration = Duration::from_secs(5);

/// Installs the recorder, and answers for as long as the process lives: through its shutdown too.
/// `more` renders the metrics that do not go through the recorder.
pub fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    ready: Arc<AtomicBool>,
    more: fn() -> String,
) -> Result<()> {
    let builder = PrometheusBuilder::new().set_buckets(&SIZES)?;
    let recorder =
        builder.set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &SECONDS)?.install_recorder()?;
    metrics::describe_gauge!("tiphys_build_info", "Always 1. Its label is the version of Tiphys.");
    metrics::gauge!("tiphys_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);

    let scraped = recorder.clone();
    let metrics =
        async move || ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], scraped.render() + &more());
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
