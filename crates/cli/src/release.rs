//! `tiphys release`: takes our finalizers off, with no database, so that nothing is left undeletable.

use std::path::PathBuf;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tiphys_cluster::{DeletePod, Error, Kind, Kubernetes, Objects, Paging, Pods, Selection};
use tiphys_model::json::list;
use tiphys_model::labels;
use tiphys_model::pod::PodRef;

use crate::client::text::counted;
use crate::exit::{CommandResult, usage};

/// Quick for a large run, and gentle on the API server.
const AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct Flags {
    /// [default: KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Only this namespace [default: all]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Only the pods and workflows of this instance [default: of every instance]
    #[arg(long, value_name = "ID")]
    instance_id: Option<String>,
    /// Count them, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(flags: Flags) -> CommandResult {
    let cluster = Kubernetes::connect(flags.kubeconfig.as_deref()).await.map_err(usage)?;
    let pods = release_all(&cluster, Kind::Pod, &flags).await?;
    let workflows = release_all(&cluster, Kind::Workflow, &flags).await?;
    let verb = if flags.dry_run { "would release" } else { "released" };
    println!("{verb} {} and {}", counted(pods, "pod"), counted(workflows, "workflow"));
    Ok(())
}

async fn release_all(cluster: &Kubernetes, kind: Kind, flags: &Flags) -> Result<u32> {
    let instance = flags.instance_id.as_ref().map(|id| format!("{}={id}", labels::INSTANCE_ID));
    let ours = (kind == Kind::Pod).then(|| labels::DATABASE.to_owned());
    let selection = Selection {
        namespace: flags.namespace.clone(),
        labels: ours.into_iter().chain(instance).collect::<Vec<_>>().join(","),
        fields: String::new(),
    };
    let (mut paging, mut count) = (Paging { limit: Some(Paging::USUAL_LIMIT), after: None }, 0);
    loop {
        let page = match cluster.list(kind, &selection, &paging).await {
            // The list has expired. What is released already is skipped the next time round.
            Err(Error::Conflict(_)) if paging.after.take().is_some() => continue,
            page => page.with_context(|| format!("cannot list {}", kind.plural()))?,
        };
        let held: Vec<_> = page.items.into_iter().filter(|object| finalizers(object).any(is_ours)).collect();
        count += held.len() as u32;
        if !flags.dry_run {
            let releases = stream::iter(held).map(|object| release(cluster, kind, object));
            releases.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        }
        paging.after = page.next;
        if paging.after.is_none() {
            return Ok(count);
        }
    }
}

async fn release(cluster: &Kubernetes, kind: Kind, object: Value) -> Result<()> {
    let field = |name| object["metadata"][name].as_str().unwrap_or_default().to_owned();
    let (namespace, name) = (field("namespace"), field("name"));
    let released = match kind {
        Kind::Pod => {
            release_pod(cluster, &namespace, PodRef { name: name.clone(), uid: field("uid") }, &object).await
        }
        _ => release_workflow(cluster, &namespace, &name, object).await,
    };
    match released {
        Ok(()) | Err(Error::NotFound(_) | Error::Conflict(_)) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot release the {kind} {namespace}/{name}")),
    }
}

async fn release_pod(
    cluster: &Kubernetes,
    namespace: &str,
    pod: PodRef,
    object: &Value,
) -> Result<(), Error> {
    if tiphys_cluster::pod_view_of(object).is_ok_and(|view| view.gated) {
        Pods::delete(cluster, namespace, &pod, DeletePod::default()).await?;
    }
    cluster.release(namespace, &pod).await
}

async fn release_workflow(
    cluster: &Kubernetes,
    namespace: &str,
    name: &str,
    mut object: Value,
) -> Result<(), Error> {
    loop {
        let others: Vec<_> = finalizers(&object).filter(|finalizer| !is_ours(finalizer)).collect();
        let patch = json!({"metadata": {"resourceVersion": object["metadata"]["resourceVersion"], "finalizers": others}});
        match cluster.patch(Kind::Workflow, namespace, name, &patch).await {
            Err(Error::Conflict(_)) => {
                object = Objects::get(cluster, Kind::Workflow, namespace, name).await?
            }
            result => return result.map(drop),
        }
    }
}

fn finalizers(object: &Value) -> impl Iterator<Item = &Value> {
    list(&object["metadata"]["finalizers"]).iter()
}

fn is_ours(finalizer: &Value) -> bool {
    finalizer == labels::FINALIZER
}
