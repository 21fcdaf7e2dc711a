//! The fields of a workflow's spec, other than its templates.

use tiphys_model::{ObjectKind, ObjectRef};

use super::values::Naming;
use super::{Checker, Purpose};
use crate::calls::{self, Call};
use crate::diagnostic::quoted;
use crate::duration;
use crate::field::{At, Field};

const POD_GC: [&str; 4] = ["OnPodCompletion", "OnPodSuccess", "OnWorkflowCompletion", "OnWorkflowSuccess"];

impl<'w> Checker<'w> {
    pub(super) fn spec(&mut self) {
        let world = self.graph.world;
        for (object, field) in &world.lacking {
            self.not_found(object, field);
        }
        self.require(&world.get("workflowTemplateRef"), &["name"]);
        let templates = world.local.templates.iter();
        self.names(
            templates.map(|entry| At { value: &entry.value, field: entry.field.clone() }),
            Naming::Node,
        );
        self.workflow_arguments(&world.get("arguments"));
        if !world.lacks_base() {
            self.entrypoint_and_hooks();
        }
        self.integer(&world.get("parallelism"), 0);
        self.one_of(&world.get("shutdown"), &["Stop", "Terminate"]);
        self.retry(&world.get("retryStrategy"));
        self.locks(&world.get("synchronization"));
        self.metrics(&world.get("metrics"));
        self.pod_resources(&world.get("podResources"));
        self.pod_spec_patch(&world.get("podSpecPatch"));
        self.policies(&world.get("templateDefaults"));
        self.cleanup();
        for (_, label) in world.get("workflowMetadata").get("labelsFrom").entries() {
            self.need(&label, &["expression"]);
            self.expression(&label.get("expression"));
        }
        for key in [
            "hooks",
            "metrics",
            "podMetadata",
            "podSpecPatch",
            "synchronization",
            "templateDefaults",
            "volumes",
        ] {
            self.tag_syntax(&world.get(key));
        }
    }

    /// An object that was not looked up may well be on the cluster.
    pub(super) fn not_found(&mut self, object: &ObjectRef, field: &Field) {
        let world = self.graph.world;
        let known =
            world.library.iter().filter(|(known, value)| known.kind == object.kind && value.is_some());
        let hint = self.suggest(&object.name, known.map(|(known, _)| &known.name));
        let what = format!("{:?} {}", object.kind, quoted(&object.name));
        if self.purpose == Purpose::Run || world.was_looked_up(object) || !calls::is_object_name(&object.name)
        {
            self.lack(field, format!("{what} not found{hint}"));
        } else if object.kind != ObjectKind::ConfigMap {
            self.warning(field, format!("{what} is not among the files, so its use is not checked{hint}"));
        }
    }

    fn workflow_arguments(&mut self, arguments: &At<'w>) {
        self.arguments(arguments);
        for parameter in arguments.get("parameters").items().filter(|parameter| parameter.has("name")) {
            if parameter.has("value") || parameter.get("valueFrom").has("configMapKeyRef") {
                continue;
            }
            let name = parameter.text("name");
            let message = format!("{} has no value: set one, or submit it with -p", quoted(name));
            match self.purpose {
                Purpose::Run | Purpose::Schedule => self.error(&parameter.field, message),
                Purpose::Lint => self.warning(&parameter.field, message),
                Purpose::LintTemplate => {}
            }
        }
    }

    fn entrypoint_and_hooks(&mut self) {
        let world = self.graph.world;
        let unit = &world.local;
        let entrypoint = world.get("entrypoint");
        if entrypoint.value.is_string() {
            self.call(&Call { unit, at: entrypoint }, self.given_arguments().as_ref());
        } else if self.purpose != Purpose::LintTemplate {
            self.error(&entrypoint.field, "is required");
        }
        for (name, at) in calls::hooks(&world.get("hooks"), world.get("onExit")) {
            if let Some(expression) = at.find("expression").filter(|_| name == "exit") {
                let message =
                    "has no effect: a workflow's exit hook always runs. Put the condition in a step's when";
                self.warning(&expression.field, message);
            }
            self.hook(name, &Call { unit, at });
        }
    }

    fn cleanup(&mut self) {
        let world = self.graph.world;
        let pods = world.get("podGC");
        self.one_of(&pods.get("strategy"), &POD_GC);
        self.leniently(|checker| checker.duration(&pods.get("deleteDelayDuration"), duration::parse_go));
        for requirement in pods.get("labelSelector").get("matchExpressions").items() {
            self.require(&requirement, &["key", "operator"]);
            self.one_of(&requirement.get("operator"), &["In", "NotIn", "Exists", "DoesNotExist"]);
            if matches!(requirement.text("operator"), "In" | "NotIn") {
                self.require(&requirement, &["values"]);
            }
        }
        self.one_of(
            &world.get("volumeClaimGC").get("strategy"),
            &["OnWorkflowCompletion", "OnWorkflowSuccess"],
        );
        self.artifact_gc(&world.get("artifactGC"));
        for claim in world.get("volumeClaimTemplates").items().filter(|claim| claim.value.is_object()) {
            if !claim.get("metadata").has("name") {
                self.flaw(&claim.field.key("metadata").key("name"), "is required");
            }
        }
    }
}
