//! Argo's `resourcesDuration`. A watched pod keeps no spec, so the amounts are the template's.

use std::collections::BTreeMap;

use serde_json::Value;
use tiphys_lang::plan::Template;
use tiphys_model::exec;
use tiphys_model::pod::{ContainerState, PodView};

use crate::json::list;

const MI: f64 = 1024.0 * 1024.0;

pub(super) fn resources(pod: &PodView, template: &Template) -> BTreeMap<String, i64> {
    let mut total = BTreeMap::new();
    for container in pod.init_containers.iter().chain(&pod.containers) {
        let ContainerState::Terminated { started_at: Some(start), finished_at: Some(end), .. } =
            container.state
        else {
            continue;
        };
        // A container that could not start says that it started in 1970.
        if start.0 <= 0 {
            continue;
        }
        let declared = &declared(template, &container.name)["resources"];
        let mut amounts = BTreeMap::from([("cpu", 0.1), ("memory", 100.0 * MI)]);
        for (resource, amount) in
            ["limits", "requests"].iter().filter_map(|bound| declared[bound].as_object()).flatten()
        {
            amounts.extend(quantity(amount).map(|amount| (resource.as_str(), amount)));
        }
        for (resource, amount) in amounts {
            let unit = match resource {
                "memory" => 100.0 * MI,
                "storage" | "ephemeral-storage" => 10.0 * 1024.0 * MI,
                _ => 1.0,
            };
            let sum: &mut i64 = total.entry(resource.to_owned()).or_default();
            *sum = sum.saturating_add((end.since(start).as_secs() as f64 * amount / unit) as i64);
        }
    }
    total
}

fn declared<'a>(template: &'a Template, name: &str) -> &'a Value {
    let raw = &template.raw;
    let lists = [&raw["containerSet"]["containers"], &raw["initContainers"], &raw["sidecars"]];
    let main =
        || if name == exec::MAIN_CONTAINER { raw.get("container").or(raw.get("script")) } else { None };
    lists.into_iter().flat_map(list).find(|each| each["name"] == name).or_else(main).unwrap_or(&Value::Null)
}

pub(crate) fn quantity(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else { return value.as_f64() };
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let (prefix, base) = match &text[number.len()..] {
        suffix if suffix.ends_with('i') => (&suffix[..suffix.len() - 1], 1024_f64),
        suffix => (suffix, 1000.0),
    };
    let power = match prefix {
        "m" => -1,
        "" => 0,
        "k" | "K" => 1,
        "M" => 2,
        "G" => 3,
        "T" => 4,
        _ => return None,
    };
    Some(number.parse::<f64>().ok()? * base.powi(power))
}
