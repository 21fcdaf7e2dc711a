//! The manifest's steps as a tree and a graph, and which steps lie under which. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use tiphys_lang::plan::{Body, Plan, Site, Target, Template};
use tiphys_model::{SiteId, Tally, TemplateId};

use crate::types::Step;

/// The templates that a site may call.
pub fn targets(site: &Site) -> Vec<TemplateId> {
    match &site.target {
        Target::Template(template) => vec![*template],
        Target::Named { candidates, .. } => candidates.values().copied().collect(),
    }
}

pub fn hooks(site: &Site) -> impl Iterator<Item = SiteId> {
    site.hooks.iter().chain(&site.exit).map(|hook| hook.site)
}

/// A template's steps or tasks, each with those that it directly follows.
pub fn members(template: &Template) -> Vec<(SiteId, Vec<SiteId>)> {
    match &template.body {
        Body::Steps(groups) => {
            let before = std::iter::once(&[][..]).chain(groups.iter().map(Vec::as_slice));
            groups
                .iter()
                .zip(before)
                .flat_map(|(group, before)| group.iter().map(|site| (*site, before.to_vec())))
                .collect()
        }
        Body::Dag(dag) => {
            let sites = |tasks: &[u32]| tasks.iter().map(|task| dag.tasks[*task as usize].site).collect();
            dag.tasks.iter().map(|task| (task.site, sites(&task.needs))).collect()
        }
        _ => Vec::new(),
    }
}

/// The sites of the nodes at and under a call at any of `sites`.
pub fn closure(plan: &Plan, sites: impl IntoIterator<Item = SiteId>) -> BTreeSet<SiteId> {
    let (mut found, mut opened, mut todo) = (BTreeSet::new(), BTreeSet::new(), Vec::from_iter(sites));
    while let Some(site) = todo.pop() {
        if found.insert(site) {
            todo.extend(hooks(&plan[site]));
            for template in targets(&plan[site]).into_iter().filter(|template| opened.insert(*template)) {
                todo.extend(members(&plan[template]).into_iter().map(|(site, _)| site));
            }
        }
    }
    found
}

/// Every site that the entrypoint reaches, depth first.
pub fn tree(plan: &Plan, counts: &BTreeMap<SiteId, Tally>) -> Vec<Step> {
    /// Two wide groups in a row would otherwise have an edge for each pair.
    const MAX_EDGES: usize = 64;
    let (mut steps, mut opened) = (Vec::new(), BTreeSet::new());
    let mut todo = vec![(plan.entry, Step::default())];
    while let Some((id, place)) = todo.pop() {
        let (site, called) = (&plan[id], targets(&plan[id]));
        let template = match &site.target {
            Target::Template(template) => &plan[*template].name,
            Target::Named { name, .. } => name,
        };
        let kind = match called.first().map(|template| &plan[*template].body) {
            Some(Body::Steps(_)) => "Steps",
            Some(Body::Dag(_)) => "DAG",
            Some(Body::Suspend { .. }) => "Suspend",
            _ => "Pod",
        };
        let mut next = Vec::new();
        for template in called.into_iter().filter(|template| opened.insert(*template)) {
            next.extend(members(&plan[template]).into_iter().map(|(member, after)| {
                let after = after.iter().take(MAX_EDGES).map(|site| site.0).collect();
                (member, Step { parent: Some(id.0), depth: place.depth + 1, after, ..Step::default() })
            }));
        }
        let beside = Step {
            parent: place.parent,
            depth: place.depth,
            hook: true,
            after: vec![id.0],
            ..Step::default()
        };
        next.extend(hooks(site).map(|hook| (hook, beside.clone())));
        todo.extend(next.into_iter().rev());
        steps.push(Step {
            id: id.0,
            name: if site.name.is_empty() { template } else { &site.name }.clone(),
            template: template.clone(),
            kind: kind.into(),
            fanout: site.items.is_some(),
            counts: counts.get(&id).map(Into::into).unwrap_or_default(),
            ..place
        });
    }
    steps
}

#[cfg(test)]
pub mod tests {
    use tiphys_model::Source;

    use super::*;

    /// Three steps in a row, of which the second loops over a DAG, and an exit handler.
    pub fn plan() -> Plan {
        let manifest = "
            metadata: {name: wf, namespace: ns}
            spec:
              entrypoint: main
              onExit: work
              templates:
              - name: main
                steps:
                - [{name: prepare, template: work}]
                - [{name: crunch, template: pair, withSequence: {count: '1000'}}]
                - [{name: report, template: work, withItems: [a, b, c]}]
              - name: pair
                dag: {tasks: [{name: left, template: work}, {name: right, template: work, depends: left}]}
              - {name: work, container: {image: busybox, command: ['true']}}";
        let workflow = tiphys_lang::yaml::parse("test", manifest.as_bytes()).unwrap().remove(0).value;
        tiphys_lang::compile(&Source { workflow, ..Source::default() }).unwrap()
    }

    pub fn site(plan: &Plan, name: &str) -> SiteId {
        SiteId(plan.sites.iter().position(|site| site.name == name).unwrap() as u32)
    }

    #[test]
    fn steps_come_depth_first_with_their_edges() {
        let steps = tree(&plan(), &BTreeMap::new());
        let name = |id: &u32| steps.iter().find(|step| step.id == *id).unwrap().name.as_str();
        let lines: Vec<_> = steps
            .iter()
            .map(|step| {
                format!(
                    "{} {} after {:?}",
                    step.depth,
                    step.name,
                    step.after.iter().map(name).collect::<Vec<_>>()
                )
            })
            .collect();
        let expected = [
            "0 main after []",
            "1 prepare after []",
            "1 crunch after [\"prepare\"]",
            "2 left after []",
            "2 right after [\"left\"]",
            "1 report after [\"crunch\"]",
            "0 exit after [\"main\"]",
        ];
        assert_eq!(lines, expected);
    }
}
