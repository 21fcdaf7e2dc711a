//! The children of one CronWorkflow as the watch shows them, and which of those a pass must read again.
//!
//! Listing a cron's children makes the API server look at every Workflow of the namespace. The watch costs
//! nothing, but may be behind the cron's own status.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tiphys_model::json::list;

use super::child::Child;
use super::decide::is_recorded;
use crate::objects::text;

/// By name.
pub type Family = BTreeMap<String, Child>;

/// By the UID of their cron.
pub type Families = Arc<Mutex<BTreeMap<String, Family>>>;

/// Takes in a child, and says whether that calls for a pass. A running child's progress does not.
pub fn see(family: &mut Family, child: Child) -> bool {
    let was_running =
        family.get(&child.name).is_some_and(|known| known.uid == child.uid && known.outcome.is_none());
    let is_news = child.outcome.is_some() || !was_running;
    family.insert(child.name.clone(), child);
    is_news
}

/// The names of the children on which the watch and the cron's status disagree. On those on which they
/// agree, a pass changes nothing that the next could not put right.
pub fn doubtful(cron: &Value, family: &Family) -> BTreeSet<String> {
    let active: BTreeMap<_, _> = list(&cron["status"]["active"])
        .iter()
        .map(|active| (text(&active["name"]), text(&active["uid"])))
        .collect();
    // But for a tick that is passed over, or fired, because of a child that has ended since.
    let decides_by_children =
        cron["spec"]["concurrencyPolicy"] == "Forbid" || !cron["spec"]["stopStrategy"].is_null();
    let is_in_doubt = |child: &&Child| match child.outcome {
        None => decides_by_children || active.get(child.name.as_str()) != Some(&child.uid.as_str()),
        Some(_) => active.contains_key(child.name.as_str()) || !is_recorded(cron, child),
    };
    let unseen = active.keys().copied().filter(|name| !name.is_empty() && !family.contains_key(*name));
    family
        .values()
        .filter(is_in_doubt)
        .map(|child| child.name.as_str())
        .chain(unseen)
        .map(Into::into)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tiphys_model::{Phase, Time};

    use super::*;

    #[test]
    fn only_what_the_watch_and_the_status_disagree_on_is_read_again() {
        let child = |(name, tick, outcome): (&str, i64, Option<Phase>)| {
            let child = Child {
                awaits_archiving: false,
                name: name.into(),
                uid: name.into(),
                resource_version: String::new(),
                cron_name: "cron".into(),
                cron_uid: "cron".into(),
                tick: Some(Time::from_secs(tick)),
                outcome,
                finished_at: None,
                leaving: false,
            };
            (name.to_owned(), child)
        };
        let done = Some(Phase::Succeeded);
        let children = [
            ("counted", 1, done),
            ("ended", 2, done),
            ("running", 3, None),
            ("stale", 4, None),
            ("uncounted", 99, done),
        ];
        let family = Family::from(children.map(child));
        let active = ["ended", "running", "unseen"].map(|name| json!({"name": name, "uid": name}));
        let status = json!({"active": active, "lastScheduledTime": "1970-01-01T00:01:00Z"});
        let mut cron = json!({"metadata": {"uid": "cron"}, "status": status});
        assert_eq!(Vec::from_iter(doubtful(&cron, &family)), ["ended", "stale", "uncounted", "unseen"]);
        cron["spec"] = json!({"concurrencyPolicy": "Forbid"});
        assert!(doubtful(&cron, &family).contains("running"));
    }
}
