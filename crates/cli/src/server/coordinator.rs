//! `tiphys coordinator`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::value_parser;
use serde_json::Value;
use tiphys_coordinator::Config;
use tiphys_model::Settings;

use super::{Common, Started, given, listen, read, with_variable};
use crate::exit::{Outcome, usage};

#[derive(clap::Args)]
#[command(mut_args = with_variable)]
pub struct Flags {
    #[command(flatten)]
    common: Common,
    /// Where workers connect
    #[arg(long, value_name = "ADDR", default_value_t = Config::default().grpc)]
    grpc: SocketAddr,
    /// The URL at which workers reach this replica [default: the --grpc address]
    #[arg(long, value_name = "URL")]
    advertise: Option<String>,
    /// Where the REST API and the web page are served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:2746")]
    http: SocketAddr,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9090")]
    metrics: SocketAddr,
    /// Manage only this namespace [default: all]
    #[arg(long)]
    namespace: Option<String>,
    /// Manage the workflows with this controller-instanceid label [default: those without one]
    #[arg(long, value_name = "ID")]
    instance_id: Option<String>,
    /// How long a silent leader or worker keeps its work
    #[arg(long, value_name = "N", default_value_t = Config::default().lease_seconds, value_parser = value_parser!(u32).range(2..=3600))]
    lease_seconds: u32,
    /// Writes to Workflow objects a second, all runs together
    #[arg(long, value_name = "N", default_value_t = Config::default().status_qps, value_parser = value_parser!(u32).range(1..))]
    status_qps: u32,
    /// Kubernetes events a second, all runs together. 0 sends none
    #[arg(long, value_name = "N", default_value_t = Config::default().event_qps)]
    event_qps: u32,
    /// How long after its end a run stays in the archive, once its Workflow is deleted: 12h, 90d, 0 or forever
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = retention)]
    archive_retention: Retention,
    /// How many workflows may run at once [default: any number]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    parallelism: Option<u32>,
    /// The same for each namespace
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    namespace_parallelism: Option<u32>,
    #[command(flatten)]
    runs: RunFlags,
    #[command(flatten)]
    tls: TlsFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Fixed for each workflow when it starts")]
struct RunFlags {
    /// The pods above which a fan-out is cut into shards
    #[arg(long, value_name = "N", default_value_t = Settings::default().shard_size, value_parser = value_parser!(u32).range(1..))]
    shard_size: u32,
    /// How many of a workflow's pods may wait for a node
    #[arg(long, value_name = "N", default_value_t = Settings::default().unscheduled_cap, value_parser = value_parser!(u32).range(1..))]
    unscheduled_cap: u32,
    /// How often a pod that its node turned away is replaced. 0 turns that off
    #[arg(long, value_name = "N", default_value_t = Settings::default().replacements)]
    replacements: u32,
    /// More messages that OnTransientError retries
    #[arg(long, value_name = "REGEX")]
    transient_pattern: Option<regex::Regex>,
    /// The image for pods that need outputs, artifacts or a script
    #[arg(long, value_name = "IMAGE", default_value_t = Settings::default().executor_image)]
    executor_image: String,
    /// The URL at which pods reach the API, for large inputs and results
    #[arg(long, value_name = "URL")]
    api_url: Option<String>,
    /// The PEM certificates with which pods verify the API
    #[arg(long, value_name = "FILE")]
    api_ca: Option<PathBuf>,
    /// Argo's artifactRepository, as YAML
    #[arg(long, value_name = "FILE")]
    artifact_repository: Option<PathBuf>,
    /// Argo's workflowDefaults, as YAML
    #[arg(long, value_name = "FILE")]
    workflow_defaults: Option<PathBuf>,
    /// Where memoization caches are kept [default: --namespace, or our own]
    #[arg(long, value_name = "NAMESPACE")]
    controller_namespace: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "TLS, in PEM files")]
struct TlsFlags {
    /// The certificate chain for --grpc
    #[arg(long, value_name = "FILE", requires = "grpc_key")]
    grpc_certificate: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "grpc_certificate")]
    grpc_key: Option<PathBuf>,
    /// The certificate chain for --http
    #[arg(long, value_name = "FILE", requires = "http_key")]
    http_certificate: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "http_certificate")]
    http_key: Option<PathBuf>,
}

pub async fn run(flags: Flags) -> Outcome {
    let mut config = flags.config().map_err(usage)?;
    let tls = flags.tls.http_certificate.as_ref().zip(flags.tls.http_key.as_ref());
    let tls =
        tls.map(|(certificate, key)| tiphys_api::Tls::load(certificate, key)).transpose().map_err(usage)?;
    let register = || {
        tiphys_coordinator::metrics::register();
        tiphys_api::metrics::register();
    };
    let Some(Started { store, cluster, ready, shutdown }) =
        flags.common.start(flags.metrics, register, tiphys_coordinator::metrics::render_large_runs).await?
    else {
        return Ok(());
    };
    config.ready = ready;
    let named = given(&flags.runs.controller_namespace).or(config.namespace.clone());
    config.settings.controller_namespace = named.unwrap_or_else(|| cluster.default_namespace().into());

    let api = tiphys_api::Config {
        namespace: config.namespace.clone(),
        instance_id: config.settings.instance_id.clone(),
        workflow_defaults: config.workflow_defaults.clone(),
        ..tiphys_api::Config::default()
    };
    let router = tiphys_api::router(api, store.clone(), cluster.clone(), cluster.clone());
    let api =
        tokio::spawn(tiphys_api::serve(listen("--http", flags.http).await?, router, tls, shutdown.clone()));
    tiphys_coordinator::run(config, store, cluster, shutdown).await?;
    Ok(api.await?)
}

impl Flags {
    fn config(&self) -> Result<Config> {
        let Self { runs, tls, .. } = self;
        let pem = |file: &PathBuf| read(file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let settings = Settings {
            shard_size: runs.shard_size,
            unscheduled_cap: runs.unscheduled_cap,
            replacements: runs.replacements,
            transient_pattern: given(&runs.transient_pattern.as_ref().map(ToString::to_string)),
            executor_image: runs.executor_image.clone(),
            api_url: given(&runs.api_url),
            api_ca: runs.api_ca.as_ref().map(pem).transpose()?,
            artifact_repository: runs.artifact_repository.as_deref().map(yaml).transpose()?,
            instance_id: given(&self.instance_id),
            ..Settings::default()
        };
        let identity = |(certificate, key): (&PathBuf, &PathBuf)| {
            anyhow::Ok(tiphys_coordinator::Tls { certificate: read(certificate)?, key: read(key)? })
        };
        Ok(Config {
            grpc: self.grpc,
            advertise: given(&self.advertise),
            tls: tls.grpc_certificate.as_ref().zip(tls.grpc_key.as_ref()).map(identity).transpose()?,
            namespace: given(&self.namespace),
            settings,
            workflow_defaults: runs.workflow_defaults.as_deref().map(yaml).transpose()?,
            parallelism: self.parallelism,
            namespace_parallelism: self.namespace_parallelism,
            lease_seconds: self.lease_seconds,
            status_qps: self.status_qps,
            event_qps: self.event_qps,
            archive_retention: self.archive_retention,
            ..Config::default()
        })
    }
}

/// Named, so that clap does not take the flag for an optional one.
type Retention = Option<Duration>;

/// Go's durations, and the whole days of Argo's `archiveTTL`.
fn retention(text: &str) -> Result<Retention> {
    Ok(match text.strip_suffix('d').and_then(|days| days.parse::<u32>().ok()) {
        Some(days) => Some(Duration::from_secs(24 * 3600) * days),
        None if text == "forever" => None,
        None => Some(tiphys_lang::duration::parse_go(text)?),
    })
}

fn yaml(file: &Path) -> Result<Value> {
    let name = file.display().to_string();
    let mut documents = tiphys_lang::yaml::parse(&name, &read(file)?)?;
    ensure!(documents.len() < 2, "{name} must hold one document, and has {}", documents.len());
    documents.pop().map(|document| document.value).ok_or_else(|| anyhow!("{name} is empty"))
}
