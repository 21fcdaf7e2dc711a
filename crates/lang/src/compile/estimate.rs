//! What a template passes up to its callers: its weight, and its use of global outputs and of failures.
//!
//! Calls may chain through thousands of templates, so neither walk recurses.

use tiphys_model::{SiteId, TemplateId};

use crate::plan::{Body, Plan, Site, Target, Template};

/// `widths` holds the number of items of each site, or 1.
pub(super) fn finish(plan: &mut Plan, widths: &[u32]) {
    let mut owned = vec![Vec::new(); plan.templates.len()];
    let mut top = Vec::new();
    for (site, id) in plan.sites.iter().zip(0..) {
        site.owner.map_or(&mut top, |owner| &mut owned[owner.0 as usize]).push(SiteId(id));
    }
    let callees: Vec<Vec<_>> =
        owned.iter().map(|sites| sites.iter().flat_map(|id| targets(&plan[*id])).collect()).collect();
    spread(plan, &callees, |template| &mut template.uses_globals);
    spread(plan, &callees, |template| &mut template.reads_failures);
    for index in callees_first(&callees) {
        owned[index].iter().for_each(|id| finish_site(plan, *id));
        let weigh = |id: &SiteId| plan[*id].weight.saturating_mul(widths[id.0 as usize]);
        plan.templates[index].weight = match &plan.templates[index].body {
            Body::Steps(groups) => groups.iter().flatten().map(weigh).fold(0, u32::saturating_add),
            Body::Dag(dag) => dag.tasks.iter().map(|task| weigh(&task.site)).fold(0, u32::saturating_add),
            body => body.is_pod().into(),
        };
    }
    top.into_iter().for_each(|id| finish_site(plan, id));
}

fn targets(site: &Site) -> Vec<TemplateId> {
    match &site.target {
        Target::Template(id) => vec![*id],
        Target::Named { candidates, .. } => candidates.values().copied().collect(),
    }
}

/// A site's hooks come before it in the plan, so they are done. A template that is still being
/// weighed, as in a recursive call, has a weight of 0 and counts as one pod.
fn finish_site(plan: &mut Plan, id: SiteId) {
    let site = &plan[id];
    let targets = targets(site);
    let hooks = || site.hooks.iter().chain(&site.exit).map(|hook| &plan[hook.site]);
    let own = targets.iter().map(|id| plan[*id].weight).max().unwrap_or(0).max(1);
    let weight = hooks().map(|hook| hook.weight).fold(own, u32::saturating_add);
    let pinned = targets.iter().any(|id| plan[*id].daemon || plan[*id].uses_globals)
        || hooks().any(|hook| hook.pinned);
    let reads_failures =
        targets.iter().any(|id| plan[*id].reads_failures) || hooks().any(|hook| hook.reads_failures);
    let site = &mut plan.sites[id.0 as usize];
    (site.weight, site.reads_failures) = (weight, reads_failures);
    site.pinned |= pinned;
}

/// Sets a flag on every template that leads to one that has it.
fn spread(plan: &mut Plan, callees: &[Vec<TemplateId>], flag: fn(&mut Template) -> &mut bool) {
    let mut callers = vec![Vec::new(); callees.len()];
    for (caller, callees) in callees.iter().enumerate() {
        callees.iter().for_each(|callee| callers[callee.0 as usize].push(caller));
    }
    let mut pending: Vec<_> = (0..callees.len()).filter(|index| *flag(&mut plan.templates[*index])).collect();
    while let Some(index) = pending.pop() {
        for &caller in &callers[index] {
            if !std::mem::replace(flag(&mut plan.templates[caller]), true) {
                pending.push(caller);
            }
        }
    }
}

/// Every template, after those that it calls unless they call it back.
fn callees_first(callees: &[Vec<TemplateId>]) -> Vec<usize> {
    let mut order = Vec::new();
    let mut seen = vec![false; callees.len()];
    let mut stack = Vec::new();
    for root in 0..callees.len() {
        if !std::mem::replace(&mut seen[root], true) {
            stack.push((root, callees[root].iter()));
        }
        while let Some((index, rest)) = stack.last_mut() {
            match rest.next().map(|callee| callee.0 as usize) {
                Some(callee) if std::mem::replace(&mut seen[callee], true) => {}
                Some(callee) => stack.push((callee, callees[callee].iter())),
                None => {
                    order.push(*index);
                    stack.pop();
                }
            }
        }
    }
    order
}
