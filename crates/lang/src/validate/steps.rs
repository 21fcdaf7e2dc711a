//! Steps and DAG templates: their calls, loops and dependencies, and who may read whose outputs.

use std::collections::BTreeMap;

use super::Checker;
use super::order::Order;
use super::values::Naming;
use super::variables::{Frame, Place, Read, Sibling};
use crate::calls::{self, Call, Definition, LOOPS};
use crate::compile::parts;
use crate::depends;
use crate::diagnostic::quoted;
use crate::field::{At, Field};
use crate::plan::{Depends, TaskResult};
use crate::world::Unit;

/// The most items of one loop.
pub const MAX_ITEMS: u64 = 10_000_000;

pub(super) fn loops(site: &At<'_>) -> bool {
    LOOPS.iter().any(|key| site.has(key))
}

impl<'w> Checker<'w> {
    pub(super) fn composite(
        &mut self,
        definition: &Definition<'w>,
        body: &'static str,
        outer: Option<&Place<'_>>,
    ) {
        let template = &definition.at;
        let sites: Vec<_> = calls::sites(template).collect();
        self.names(sites.iter().cloned(), Naming::Step);
        let callees: Vec<_> = sites.iter().map(|site| self.site(definition.unit, site)).collect();
        let siblings = sites.iter().zip(&callees).map(|(site, callee)| Sibling {
            name: self.graph.fill(site.text("name")),
            site: site.clone(),
            callee: callee.as_ref().map(|callee| callee.at.value),
        });
        let frame = Frame::new(template, body, siblings.collect(), outer);
        let mut reads = Vec::new();
        for (index, (site, callee)) in sites.iter().zip(&callees).enumerate() {
            let place = Place::at(&frame, index);
            for (key, member) in site.entries().filter(|(key, _)| *key != "inline") {
                reads.extend(self.variables(&member, &place).into_iter().map(|read| (index, key, read)));
            }
            for artifact in site.get("arguments").get("artifacts").items() {
                self.variable_name(&artifact.get("from"), &place);
            }
            if let Some(inline) = callee.as_ref().filter(|callee| callee.inline) {
                self.template(inline, Some(&place));
            }
        }
        // Argo checks the variables of no other field here.
        for (key, member) in template.entries().filter(|(key, _)| *key != body) {
            if key == "outputs" {
                self.output_variables(&member, &Place::of(&frame));
            } else if key == "inputs" {
                self.leniently(|checker| checker.tag_syntax(&member));
            } else {
                self.tag_syntax(&member);
            }
        }
        if body == "dag" {
            self.variables(&template.get("dag").get("target"), &Place::of(&frame));
            let order = self.dag(&template.get("dag"), &sites, &frame.by_name);
            self.task_reads(&order, &sites, reads);
        } else {
            self.step_reads(template, &sites, reads);
        }
    }

    fn output_variables(&mut self, outputs: &At<'_>, place: &Place<'_>) {
        self.variables(outputs, place);
        for parameter in outputs.get("parameters").items() {
            self.variable_name(&parameter.get("valueFrom").get("parameter"), place);
        }
        for artifact in outputs.get("artifacts").items() {
            self.variable_name(&artifact.get("from"), place);
        }
    }

    fn site(&mut self, unit: &'w Unit, site: &At<'w>) -> Option<Definition<'w>> {
        let arguments = site.get("arguments");
        self.arguments(&arguments);
        for parameter in arguments.get("parameters").items() {
            if parameter.value.is_object() && !parameter.has("value") && !parameter.has("valueFrom") {
                self.error(&parameter.field, "an argument needs value or valueFrom");
            }
        }
        self.condition(&site.get("when"));
        if loops(site) {
            self.items(site);
        }
        for (name, at) in calls::site_hooks(site) {
            self.hook(name, &Call { unit, at });
        }
        self.call(&Call { unit, at: site.clone() }, Some(&arguments))
    }

    fn items(&mut self, site: &At<'_>) {
        self.at_most_one(site, &LOOPS);
        if let Some(sequence) = site.find("withSequence") {
            self.at_most_one(&sequence, &["count", "end"]);
            self.integer(&sequence.get("count"), 0);
            self.integer(&sequence.get("start"), i64::MIN);
            self.integer(&sequence.get("end"), i64::MIN);
            if !sequence.has("count") && !sequence.has("end") {
                self.flaw(&sequence.field, "needs count or end");
            }
        }
        let field = site.field.key(LOOPS.into_iter().find(|key| site.has(key)).unwrap_or_default());
        match parts::width(site.value, |text| self.graph.fill(text)) {
            Some(width) if width > MAX_ITEMS => {
                self.flaw(
                    &field,
                    format!("{width} items are more than the limit of {MAX_ITEMS} for one loop"),
                );
            }
            // Under a false `when`, the list is never read.
            None if site.has("withParam") && !site.text("withParam").contains("{{") && !site.has("when") => {
                self.flaw(&field, "expected a JSON list");
            }
            _ => {}
        }
    }

    fn dag(&mut self, dag: &At<'_>, tasks: &[At<'_>], by_name: &BTreeMap<String, usize>) -> Order {
        self.require(dag, &["tasks"]);
        let uses_depends = tasks.iter().any(|task| task.has("depends"));
        let mut needs = Vec::new();
        for task in tasks {
            if uses_depends && task.has("dependencies") {
                self.error(&task.field.key("dependencies"), "a DAG cannot use both depends and dependencies");
            }
            if uses_depends && task.has("continueOn") {
                let message =
                    "cannot be used in a DAG with depends: depend on TASK.Failed or TASK.Errored instead";
                self.error(&task.field.key("continueOn"), message);
            }
            if (uses_depends || task.has("dependencies"))
                && task.text("name").starts_with(|c: char| c.is_ascii_digit())
            {
                self.error(
                    &task.field.key("name"),
                    "cannot start with a digit where depends or dependencies is used",
                );
            }
            needs.push(self.needs(task, tasks, by_name));
        }
        let target = self.graph.fill(dag.text("target"));
        for name in target.split_whitespace().filter(|_| !target.contains("{{")) {
            self.task_named(name, &dag.field.key("target"), by_name);
        }
        let order = Order::new(needs);
        self.cycles(&order, tasks);
        order
    }

    fn needs(&mut self, task: &At<'_>, tasks: &[At<'_>], by_name: &BTreeMap<String, usize>) -> Vec<usize> {
        let mut needs = Vec::new();
        for dependency in task.get("dependencies").items() {
            let name = self.graph.fill(dependency.value.as_str().unwrap_or_default());
            needs.extend(self.task_named(&name, &dependency.field, by_name));
        }
        let Some(At { field, .. }) = task.find("depends") else { return needs };
        let text = self.graph.fill(task.text("depends"));
        let parsed = depends::parse(&text, |name, result| {
            let need = self.task_named(name, &field, by_name);
            let of_items = matches!(result, Some(TaskResult::AnySucceeded | TaskResult::AllFailed));
            if need.is_some_and(|need| of_items && !loops(&tasks[need])) {
                self.error(
                    &field,
                    format!("AnySucceeded and AllFailed need a loop, and task {name:?} has none"),
                );
            }
            needs.extend(need);
            Depends::All(Vec::new())
        });
        if let Err(cause) = parsed {
            self.error(&field, cause);
        }
        needs
    }

    fn task_named(&mut self, name: &str, field: &Field, by_name: &BTreeMap<String, usize>) -> Option<usize> {
        if !by_name.contains_key(name) {
            self.error(
                field,
                format!("no task is named {}{}", quoted(name), self.suggest(name, by_name.keys())),
            );
        }
        by_name.get(name).copied()
    }

    /// A task sees its ancestors, and its hooks see the task too. Argo refuses only some other reads.
    fn task_reads(&mut self, order: &Order, tasks: &[At<'_>], reads: Vec<(usize, &str, Read)>) {
        if !order.is_acyclic() {
            return;
        }
        let descents = order.descents(reads.iter().map(|(reader, _, read)| (*reader, read.sibling)));
        for (reader, key, read) in reads {
            if descents.contains(&(reader, read.sibling)) || (reader == read.sibling && key == "hooks") {
                continue;
            }
            let other = &tasks[read.sibling];
            let message = format!(
                "failed to resolve {{{{{}}}}}: this task does not depend on {}",
                read.name,
                quoted(other.text("name"))
            );
            if (key == "arguments" && read.leading) || (read.name.ends_with(".status") && !other.has("hooks"))
            {
                self.error(&read.field, message);
            } else {
                self.warning(&read.field, message);
            }
        }
    }

    /// A step sees earlier groups, and its hooks see the step too. Argo lets it name those before it in
    /// its own group, and then waits for them for ever.
    fn step_reads(&mut self, template: &At<'_>, steps: &[At<'_>], reads: Vec<(usize, &str, Read)>) {
        let groups = template.get("steps").items().enumerate();
        let group_of: Vec<_> = groups.flat_map(|(index, group)| group.items().map(move |_| index)).collect();
        for (reader, key, read) in reads {
            let own = reader == read.sibling;
            if group_of.get(read.sibling) < group_of.get(reader) || (own && key == "hooks") {
                continue;
            }
            let other = quoted(steps[read.sibling].text("name"));
            let message =
                format!("failed to resolve {{{{{}}}}}: step {other} is not in an earlier group", read.name);
            if read.sibling < reader || (own && read.name.ends_with(".status")) {
                self.warning(&read.field, message);
            } else {
                self.error(&read.field, message);
            }
        }
    }
}
