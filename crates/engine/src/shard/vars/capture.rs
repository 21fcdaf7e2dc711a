//! What a loop takes along to its child shards, which cannot see the nodes around it.

use std::collections::{BTreeMap, BTreeSet};

use tiphys_lang::tags;
use tiphys_model::{Node, Text, Var};

use super::facts::Facts;
use super::found::{FAILURES, Found, STATUS, root_of};
use super::scope::Vars;
use super::volumes;

/// The variables that the site of the fan-out `node` reads, and that a child shard cannot work out for itcaller.
pub fn capture(facts: Facts, node: &Node) -> BTreeMap<String, Var> {
    let (site, caller) = (facts.program.site_of(node), Vars::at_site(facts, node));
    let mut pending: Vec<_> = site.reads.iter().cloned().chain([STATUS.to_owned()]).collect();
    pending.extend(site.reads_failures.then(|| FAILURES.to_owned()));
    let (mut seen, mut vars) = (BTreeSet::new(), BTreeMap::new());
    while let Some(name) = pending.pop() {
        if !seen.insert(name.clone()) {
            continue;
        }
        pending.extend(caller.all_names(&name));
        // An expression may go on past an artifact's name, into its fields.
        let whole = name.rsplit_once('.').map(|(whole, _)| whole);
        pending.extend(whole.filter(|whole| whole.contains(".artifacts.")).map(str::to_owned));
        let Some(found) = caller.find(&name) else { continue };
        if let Found::Text(value) = &found {
            pending.extend(mentioned_in(value));
        }
        let is_known_everywhere = matches!(root_of(&name), "workflow" | "item");
        if !is_known_everywhere || name == STATUS || name == FAILURES {
            vars.insert(name, found.into_stored());
        }
    }
    vars.extend(volumes::capture(facts, node));
    vars
}

/// The variables that a value may lead to: those in its tags, or itself if `from` may take it for a name.
fn mentioned_in(value: &Text) -> Vec<String> {
    if !value.has_tags() {
        let is_name = value.len() < 1024 && matches!(root_of(value), "steps" | "tasks" | "inputs");
        return is_name.then(|| value.to_string()).into_iter().collect();
    }
    tags::references(value).unwrap_or_default().into_iter().map(|reference| reference.name).collect()
}
