//! The bodies of templates that call no other.

use std::collections::{BTreeMap, HashSet};

use super::Checker;
use super::order::Order;
use super::values::{Naming, without_tags};
use crate::diagnostic::quoted;
use crate::field::{At, list};
use crate::{duration, yaml};

/// Argo's own containers. A manifest that used these names could not go back to it.
const RESERVED: [&str; 2] = ["wait", "supervisor"];

impl<'w> Checker<'w> {
    pub(super) fn leaf(&mut self, template: &At<'w>, body: &'static str) {
        let at = template.get(body);
        for container in template.get("initContainers").items() {
            self.require(&container, &["name"]);
        }
        for container in template.get("sidecars").items().chain(at.get("containers").items()) {
            if RESERVED.contains(&container.text("name")) {
                self.error(
                    &container.field.key("name"),
                    "this name is reserved for one of Argo's own containers",
                );
            }
        }
        match body {
            "container" => {
                self.image(&at, body);
                self.mounts(&at, Some(template));
            }
            "script" => self.image(&at, body),
            "containerSet" => self.container_set(&at, template),
            "resource" => self.resource(&at, template),
            "suspend" => self.duration(&at.get("duration"), duration::parse_argo),
            "http" => {
                self.inherit_or_need(&at, body, "url");
                self.expression(&at.get("successCondition"));
            }
            _ => at.get("transformation").items().for_each(|step| self.expression(&step.get("expression"))),
        }
    }

    fn has_default(&self, body: &str, key: &str) -> bool {
        !self.graph.world.spec["templateDefaults"][body][key].is_null()
    }

    fn image(&mut self, container: &At<'_>, body: &str) {
        if container.value.is_object() && !container.has("image") && !self.has_default(body, "image") {
            self.lack(&container.field.key("image"), "is required");
        }
    }

    fn inherit_or_need(&mut self, at: &At<'_>, body: &str, key: &'static str) {
        if !self.has_default(body, key) {
            self.need(at, &[key]);
        }
    }

    /// No two volumes, nor the input artifacts of `template`, may be at one path.
    fn mounts(&mut self, container: &At<'w>, template: Option<&At<'w>>) {
        let volumes = container.get("volumeMounts").items().map(|mount| mount.get("mountPath"));
        let artifacts =
            template.into_iter().flat_map(|template| template.get("inputs").get("artifacts").items());
        let mut seen = HashSet::new();
        for at in volumes.chain(artifacts.map(|artifact| artifact.get("path"))) {
            if let Some(path) = at.value.as_str().filter(|path| !seen.insert(*path)) {
                self.error(&at.field, format!("something is already mounted at {}", quoted(path)));
            }
        }
    }

    fn container_set(&mut self, set: &At<'w>, template: &At<'w>) {
        self.require(set, &["containers"]);
        self.names(set.get("containers").items(), Naming::Node);
        self.mounts(set, None);
        self.integer(&set.get("retryStrategy").get("retries"), 0);
        self.duration(&set.get("retryStrategy").get("duration"), duration::parse_go);
        let members: Vec<_> = set.get("containers").items().collect();
        let by_name: BTreeMap<_, _> = members.iter().map(|member| member.text("name")).zip(0..).collect();
        let mut needs = vec![Vec::new(); members.len()];
        for (member, needs) in members.iter().zip(&mut needs) {
            for dependency in member.get("dependencies").items() {
                let name = dependency.value.as_str().unwrap_or_default();
                needs.extend(by_name.get(name));
                if !by_name.contains_key(name) {
                    let hint = self.suggest(name, by_name.keys());
                    self.error(&dependency.field, format!("no container is named {}{hint}", quoted(name)));
                }
            }
        }
        self.cycles(&Order::new(needs), &members);
        let outputs = template.get("outputs");
        let has_files =
            template.get("inputs").has("artifacts") || outputs.has("parameters") || outputs.has("artifacts");
        if has_files && !by_name.contains_key("main") {
            self.error(&set.field.key("containers"), "inputs and outputs need a container named \"main\"");
        }
    }

    fn resource(&mut self, resource: &At<'_>, template: &At<'_>) {
        self.require(resource, &["action"]);
        self.one_of(&resource.get("action"), &["get", "create", "apply", "delete", "replace", "patch"]);
        if resource.text("action") == "patch" {
            self.one_of(&resource.get("mergeStrategy"), &["strategic", "merge", "json"]);
        }
        for flag in resource.get("flags").items() {
            let name = flag.value.as_str().and_then(|flag| flag.split('=').next()).unwrap_or_default();
            let is_option = name.starts_with('-') && !name.contains("{{") && name.parse::<i64>().is_err();
            if is_option && !tiphys_model::exec::RESOURCE_FLAGS.split_whitespace().any(|known| known == name)
            {
                self.error(&flag.field, format!("Tiphys does not support kubectl's {}", quoted(name)));
            }
        }
        if matches!(resource.text("action"), "get" | "delete") {
            return;
        }
        self.at_most_one(resource, &["manifest", "manifestFrom"]);
        if let Some(artifact) = resource.get("manifestFrom").find("artifact") {
            let name = artifact.text("name");
            if !list(&template.value["inputs"]["artifacts"]).iter().any(|input| input["name"] == name) {
                self.error(
                    &artifact.field.key("name"),
                    format!("no input artifact is named {}", quoted(name)),
                );
            }
        } else if !resource.has("manifest") {
            self.error(&resource.field, "needs manifest or manifestFrom");
        }
        // A tag may stand for any amount of YAML, so where there is one the text may yet come right.
        let manifest = resource.text("manifest");
        if let Err(problem) = yaml::parse("", without_tags(&self.graph.fill(manifest)).as_bytes()) {
            let line = problem.position.map_or(1, |position| position.line);
            let message = format!("in the manifest, line {line}: {}", problem.message);
            let field = resource.field.key("manifest");
            if manifest.contains("{{") { self.warning(&field, message) } else { self.error(&field, message) }
        }
    }
}
