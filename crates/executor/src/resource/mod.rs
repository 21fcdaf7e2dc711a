//! A `resource` step: what Argo has kubectl do, then the wait for its conditions, then its outputs.

mod client;
mod condition;
mod flags;
mod query;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tiphys_model::Parameter;
use tiphys_model::exec::{Output, Report};
use tiphys_model::json::list;

use self::client::{Cluster, JSON, MERGE_PATCH, found, is_passing};
use self::condition::Requirement;
use self::flags::Flags;
use crate::logs::StepLog;
use crate::net::escape;
use crate::pod::{Exit, Pod, text};
use crate::{artifacts, net};

/// The longest pause between two looks at an object. It is Argo's.
const POLL: Duration = Duration::from_secs(5);

/// One object, or with no name all that the selectors match.
struct Target {
    collection: String,
    name: Option<String>,
    manifest: Value,
}

struct Kubectl<'a> {
    cluster: Cluster,
    flags: Flags,
    spec: &'a Value,
}

pub async fn perform(
    pod: &Pod,
    spec: &Value,
    namespace: &str,
    owner: Option<&Value>,
    log: &StepLog,
) -> Result<Exit> {
    // Whatever can be wrong with the template is found before anything is changed.
    let conditions = |field: &str| {
        condition::parse(spec[field].as_str().unwrap_or_default()).context(format!("resource.{field}"))
    };
    let (success, failure) = (conditions("successCondition")?, conditions("failureCondition")?);
    let flags = Flags::parse(list(&spec["flags"]).iter().filter_map(text)).context("resource.flags")?;
    let mut manifests = manifests(pod, spec).await?;
    if let Some(owner) = owner {
        manifests.iter_mut().for_each(|manifest| add_owner(manifest, owner));
    }

    let kubectl = Kubectl { cluster: Cluster::connect(pod.outages.clone()).await?, flags, spec };
    let mut touched = Vec::new();
    for target in kubectl.targets(manifests, namespace).await? {
        touched.extend(kubectl.act(&target).await?);
    }
    let mut objects = Vec::new();
    for (path, object) in touched {
        log.line(&format!("{} {path}", spec["action"].as_str().unwrap_or_default()));
        let unconditional = success.is_empty() && failure.is_empty();
        objects.push(if unconditional { object } else { kubectl.wait(&path, &success, &failure).await? });
    }

    let object = if objects.len() > 1 {
        Some(json!({"apiVersion": "v1", "kind": "List", "items": objects}))
    } else {
        objects.pop()
    };
    let mut report = Report::default();
    for output in &pod.task.parameters {
        let value = parameter(output, object.as_ref())
            .with_context(|| format!("outputs.parameters.{}", output.name))?;
        report.outputs.parameters.push(Parameter::new(&output.name, value));
    }
    report.outputs.result =
        pod.task.result.then(|| object.map(|object| object.to_string()).unwrap_or_default().into());
    Ok(Exit::success(report))
}

/// The builder has parsed an inline manifest into `objects`.
async fn manifests(pod: &Pod, spec: &Value) -> Result<Vec<Value>> {
    let Some(name) = text(&spec["manifestFrom"]["artifact"]["name"]) else {
        return Ok(list(&spec["objects"]).to_vec());
    };
    let missing = || format!("resource.manifestFrom: there is no input artifact {name}");
    let input = pod.task.inputs.iter().find(|input| input.artifact.name == name).with_context(missing)?;
    let source = std::fs::read_to_string(artifacts::fetch_input(pod, input).await?.with_context(missing)?)?;
    let mut options = serde_saphyr::Options::default();
    options.legacy_octal_numbers = true;
    serde_saphyr::from_multiple_with_options(&source, options).context("resource.manifestFrom")
}

fn add_owner(manifest: &mut Value, owner: &Value) {
    if let Some(metadata) = manifest.get_mut("metadata").and_then(Value::as_object_mut)
        && let Value::Array(owners) = metadata.entry("ownerReferences").or_insert_with(|| json!([]))
    {
        owners.push(owner.clone());
    }
}

fn parameter(output: &Output, object: Option<&Value>) -> Result<String> {
    match (object, &output.json_path, &output.jq_filter) {
        (Some(object), Some(template), _) => query::json_path(template, object),
        (Some(object), None, Some(filter)) => query::jq(filter, object),
        _ => Ok(output.default.clone().unwrap_or_default()),
    }
}

impl Target {
    fn path(&self) -> Result<String> {
        let name = self
            .name
            .as_deref()
            .filter(|name| !matches!(*name, "." | ".."))
            .context("the resource has no name")?;
        Ok(format!("{}/{}", self.collection, escape(name)))
    }

    /// The path of an object that the server returned from this collection, and the object.
    fn holding(&self, object: Value) -> (String, Value) {
        (
            format!(
                "{}/{}",
                self.collection,
                escape(object["metadata"]["name"].as_str().unwrap_or_default())
            ),
            object,
        )
    }
}

impl Kubectl<'_> {
    async fn targets(&self, manifests: Vec<Value>, namespace: &str) -> Result<Vec<Target>> {
        let namespace = self.flags.namespace.as_deref().unwrap_or(namespace);
        let mut targets = Vec::new();
        // The flags name the objects, and the manifest is then a patch.
        for (kind, name) in &self.flags.targets {
            let collection = self.cluster.kind_named(kind).await?.collection(namespace);
            targets.push(Target {
                collection,
                name: name.clone(),
                manifest: manifests.first().cloned().unwrap_or_default(),
            });
        }
        if targets.is_empty() {
            let unlist = |manifest: Value| {
                if manifest["kind"] == "List" { list(&manifest["items"]).to_vec() } else { vec![manifest] }
            };
            for manifest in manifests.into_iter().flat_map(unlist) {
                let namespace = text(&manifest["metadata"]["namespace"]).unwrap_or(namespace);
                let collection = self.cluster.kind_of(&manifest).await?.collection(namespace);
                targets.push(Target {
                    collection,
                    name: text(&manifest["metadata"]["name"]).map(str::to_owned),
                    manifest,
                });
            }
        }
        ensure!(!targets.is_empty(), "a resource step needs a manifest, or flags that name a resource");
        Ok(targets)
    }

    /// Returns the objects as they now are, with their paths.
    async fn act(&self, target: &Target) -> Result<Vec<(String, Value)>> {
        let object = match self.spec["action"].as_str().unwrap_or_default() {
            "create" => self.write("POST", &target.collection, JSON, target).await?,
            "apply" => self.write("PATCH", &target.path()?, "application/apply-patch+yaml", target).await?,
            "replace" if self.flags.force => {
                self.delete(&target.path()?).await?;
                self.write("POST", &target.collection, JSON, target).await?
            }
            "replace" => self.replace(target).await?,
            "patch" => {
                // Argo gives kubectl its own `--type` first, and the last one counts.
                let strategy = self.flags.strategy.as_deref().or(text(&self.spec["mergeStrategy"]));
                let kind = match strategy.unwrap_or("strategic") {
                    "strategic" => "application/strategic-merge-patch+json",
                    "merge" => MERGE_PATCH,
                    "json" => "application/json-patch+json",
                    other => bail!("the patch's type, {other:?}, is not strategic, merge or json"),
                };
                self.write("PATCH", &target.path()?, kind, target).await?
            }
            "get" if target.name.is_none() => return self.matching(target).await,
            "get" => {
                let path = self.part_of(&target.path()?);
                let answer = self.cluster.get(&path).await;
                let object = if self.flags.ignore_not_found { found(answer)? } else { Some(answer?) };
                return Ok(object.map(|object| (path, object)).into_iter().collect());
            }
            "delete" if target.name.is_some() => {
                return self.delete(&target.path()?).await.map(|()| Vec::new());
            }
            "delete" => {
                let Flags { all, selector, field_selector, .. } = &self.flags;
                let selects =
                    [selector, field_selector].into_iter().flatten().any(|each| !each.trim().is_empty());
                ensure!(*all || selects, "delete needs a name, a selector or --all");
                for (path, _) in self.matching(target).await? {
                    self.delete(&path).await?;
                }
                return Ok(Vec::new());
            }
            other => bail!("resource.action: {other:?} is not create, apply, delete, replace, patch or get"),
        };
        Ok(vec![target.holding(object)])
    }

    /// The path of the subresource, if the flags name one.
    fn part_of(&self, path: &str) -> String {
        self.flags
            .subresource
            .as_deref()
            .map_or_else(|| path.to_owned(), |part| format!("{path}/{}", escape(part)))
    }

    async fn write(&self, method: &str, path: &str, kind: &str, target: &Target) -> Result<Value> {
        let manager = escape(self.flags.field_manager.as_deref().unwrap_or("kubectl"));
        let validation = if self.flags.lenient { "Ignore" } else { "Strict" };
        let force = if kind.contains("apply") { "&force=true" } else { "" };
        let path = self.part_of(path);
        let url = format!("{path}?fieldManager={manager}&fieldValidation={validation}{force}");
        self.cluster.send(method, &url, Some((kind, &target.manifest))).await
    }

    /// Custom resources cannot be replaced without naming a version.
    async fn replace(&self, target: &Target) -> Result<Value> {
        let path = target.path()?;
        let mut manifest = target.manifest.clone();
        let metadata = manifest
            .get_mut("metadata")
            .and_then(Value::as_object_mut)
            .context("the manifest has no metadata")?;
        if !metadata.contains_key("resourceVersion") {
            metadata.insert(
                "resourceVersion".into(),
                self.cluster.get(&path).await?["metadata"]["resourceVersion"].clone(),
            );
        }
        self.write("PUT", &path, JSON, &Target { collection: String::new(), name: None, manifest }).await
    }

    async fn matching(&self, target: &Target) -> Result<Vec<(String, Value)>> {
        let [labels, fields] = [&self.flags.selector, &self.flags.field_selector]
            .map(|each| escape(each.as_deref().unwrap_or_default()));
        let page = self
            .cluster
            .get(&format!("{}?labelSelector={labels}&fieldSelector={fields}", target.collection))
            .await?;
        Ok(list(&page["items"]).iter().map(|object| target.holding(object.clone())).collect())
    }

    /// Like kubectl, it waits until the object is gone.
    async fn delete(&self, path: &str) -> Result<()> {
        let Some(object) = found(self.cluster.get(path).await)? else { return Ok(()) };
        let policy = match self.flags.cascade.as_deref() {
            Some("orphan" | "false") => "Orphan",
            Some("foreground") => "Foreground",
            _ => "Background",
        };
        let grace = self.flags.grace_period.or(self.flags.force.then_some(0));
        let options = json!({"propagationPolicy": policy, "gracePeriodSeconds": grace});
        found(self.cluster.send("DELETE", path, Some((JSON, &options))).await)?;
        let mut pauses = net::pauses();
        let is_same = |now: Value| now["metadata"]["uid"] == object["metadata"]["uid"];
        while !self.flags.no_wait && found(self.cluster.get(path).await)?.is_some_and(is_same) {
            tokio::time::sleep(pauses.next().unwrap_or(POLL).min(POLL)).await;
        }
        Ok(())
    }

    /// Any one failure requirement fails the step, and it takes every success requirement to end it.
    async fn wait(&self, path: &str, success: &[Requirement], failure: &[Requirement]) -> Result<Value> {
        let mut pauses = net::pauses();
        loop {
            match found(self.cluster.get(path).await) {
                Ok(Some(object)) => {
                    let json = object.to_string();
                    if let Some(met) = failure.iter().find(|requirement| requirement.holds(&json)) {
                        bail!("failure condition '{}' evaluated true", met.text);
                    }
                    if success.iter().all(|requirement| requirement.holds(&json)) {
                        return Ok(object);
                    }
                }
                Ok(None) => bail!("{path} was deleted while its conditions were being checked"),
                Err(error) if is_passing(&error) => {
                    eprintln!("tiphys: waiting for the API server: {error:#}")
                }
                Err(error) => return Err(error),
            }
            tokio::time::sleep(pauses.next().unwrap_or(POLL).min(POLL)).await;
        }
    }
}
