//! The metrics that workflows declare, under Argo's names.
//!
//! They have a registry of their own because the `metrics` crate has neither fractional counters nor
//! buckets that are chosen at run time, and cannot bound the series that users' labels make.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tiphys_lang::plan::MetricKind;

use crate::metrics::{ARGO_PODS, ARGO_RESTARTS};

const PREFIX: &str = "argo_workflows_";
/// A label that holds an item would otherwise make a series for each of 150,000 pods.
const MAX_SERIES: usize = 10_000;
/// So that one such metric leaves room for the others.
const MAX_SERIES_OF_ONE: usize = 2_000;
const MAX_LABEL_BYTES: usize = 4096;
/// A series that has not changed for this long makes way when there is no room.
const STALE: Duration = Duration::from_secs(3600);
const PRUNE_EVERY: Duration = Duration::from_secs(60);

type Labels = Vec<(String, String)>;

pub struct Sample<'a> {
    pub name: &'a str,
    pub help: &'a str,
    pub labels: Labels,
    pub kind: &'a MetricKind,
    pub value: f64,
}

#[derive(Default)]
pub struct Registry {
    families: BTreeMap<String, Family>,
    series: usize,
    pruned: Option<Instant>,
}

struct Family {
    help: String,
    kind: &'static str,
    /// A histogram's upper bounds, ending with infinity. The first sample decides them.
    bounds: Vec<f64>,
    series: BTreeMap<Labels, Series>,
}

struct Series {
    value: f64,
    /// For each bound, the samples at or below it.
    counts: Vec<u64>,
    changed: Instant,
}

pub fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    pub fn record(&mut self, mut sample: Sample, now: Instant) -> Result<(), &'static str> {
        sample.labels.sort();
        check(&sample)?;
        let Sample { name, help, labels, kind, value } = sample;
        let (kind_name, mut bounds) = match kind {
            MetricKind::Counter => ("counter", Vec::new()),
            MetricKind::Gauge { .. } => ("gauge", Vec::new()),
            MetricKind::Histogram { buckets } => {
                ("histogram", [buckets.as_slice(), &[f64::INFINITY]].concat())
            }
        };
        bounds.sort_by(f64::total_cmp);
        bounds.dedup();
        if self.families.get(name).is_some_and(|family| family.kind != kind_name) {
            return Err("another workflow gave the metric another type");
        }
        if !self.families.get(name).is_some_and(|family| family.series.contains_key(&labels)) {
            self.make_room(name, now)?;
            self.series += 1;
        }
        let new = || Family { help: help.into(), kind: kind_name, bounds, series: BTreeMap::new() };
        let family = self.families.entry(name.into()).or_insert_with(new);
        let new = || Series { value: 0.0, counts: vec![0; family.bounds.len()], changed: now };
        let series = family.series.entry(labels).or_insert_with(new);
        series.changed = now;
        match kind {
            MetricKind::Gauge { operation, .. } if operation == "Sub" => series.value -= value,
            MetricKind::Gauge { operation, .. } if operation != "Add" => series.value = value,
            _ => series.value += value,
        }
        for (count, bound) in series.counts.iter_mut().zip(&family.bounds) {
            *count += u64::from(value <= *bound);
        }
        Ok(())
    }

    fn make_room(&mut self, name: &str, now: Instant) -> Result<(), &'static str> {
        let is_full = |registry: &Self| {
            let own = registry.families.get(name).map_or(0, |family| family.series.len());
            registry.series >= MAX_SERIES || own >= MAX_SERIES_OF_ONE
        };
        if is_full(self) && self.pruned.is_none_or(|pruned| now - pruned >= PRUNE_EVERY) {
            self.pruned = Some(now);
            self.families.retain(|_, family| {
                family.series.retain(|_, series| now - series.changed < STALE);
                !family.series.is_empty()
            });
            self.series = self.families.values().map(|family| family.series.len()).sum();
        }
        if is_full(self) { Err("there are too many series") } else { Ok(()) }
    }

    pub fn render(&self) -> String {
        let mut page = String::new();
        for (name, family) in &self.families {
            let name = format!("{PREFIX}{name}");
            _ = writeln!(page, "# HELP {name} {}\n# TYPE {name} {}", escape(&family.help), family.kind);
            for (labels, series) in &family.series {
                let mut line = |suffix: &str, bound: Option<f64>, value: f64| {
                    let pair = |(key, text): &(_, String)| {
                        format!("{key}=\"{}\"", escape(text).replace('"', "\\\""))
                    };
                    let bound = bound.map(|bound| format!("le=\"{}\"", number(bound)));
                    let pairs = labels.iter().map(pair).chain(bound).collect::<Vec<_>>().join(",");
                    let pairs = if pairs.is_empty() { pairs } else { format!("{{{pairs}}}") };
                    _ = writeln!(page, "{name}{suffix}{pairs} {}", number(value));
                };
                let Some(total) = series.counts.last() else {
                    line("", None, series.value);
                    continue;
                };
                for (count, bound) in series.counts.iter().zip(&family.bounds) {
                    line("_bucket", Some(*bound), *count as f64);
                }
                line("_sum", None, series.value);
                line("_count", None, *total as f64);
            }
        }
        page
    }
}

/// One bad line would make Prometheus refuse the whole page. The labels are sorted.
fn check(Sample { name, labels, kind, value, .. }: &Sample) -> Result<(), &'static str> {
    let is_word = |text: &str| {
        text.starts_with(|c: char| !c.is_ascii_digit())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let histogram = matches!(kind, MetricKind::Histogram { .. });
    let is_label = |key: &str| is_word(key) && !key.starts_with("__") && !(histogram && key == "le");
    if !is_word(name) || !labels.iter().all(|(key, _)| is_label(key)) {
        Err("its name or a label's is invalid")
    } else if [ARGO_PODS, ARGO_RESTARTS].iter().any(|own| own.strip_prefix(PREFIX) == Some(name)) {
        Err("a metric of the worker has its name")
    } else if labels.windows(2).any(|pair| pair[0].0 == pair[1].0) {
        Err("a label appears twice")
    } else if labels.iter().map(|(key, text)| key.len() + text.len()).sum::<usize>() > MAX_LABEL_BYTES {
        Err("its labels are too long")
    } else if !value.is_finite() || **kind == MetricKind::Counter && *value < 0.0 {
        Err("its value is out of range")
    } else {
        Ok(())
    }
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}

fn number(value: f64) -> String {
    if value == f64::INFINITY { "+Inf".into() } else { value.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample<'a>(name: &'a str, label: &str, kind: &'a MetricKind, value: f64) -> Sample<'a> {
        Sample { name, help: "a\nb", labels: vec![("step".into(), label.into())], kind, value }
    }

    #[test]
    fn users_buckets_and_text_reach_the_page() {
        let (mut registry, kind) = (Registry::default(), MetricKind::Histogram { buckets: vec![2.5, 1.0] });
        for value in [1.0, 2.0, 7.5] {
            registry.record(sample("took", "a\"\n", &kind, value), Instant::now()).unwrap();
        }
        let page = r#"# HELP argo_workflows_took a\nb
# TYPE argo_workflows_took histogram
argo_workflows_took_bucket{step="a\"\n",le="1"} 1
argo_workflows_took_bucket{step="a\"\n",le="2.5"} 2
argo_workflows_took_bucket{step="a\"\n",le="+Inf"} 3
argo_workflows_took_sum{step="a\"\n"} 10.5
argo_workflows_took_count{step="a\"\n"} 3
"#;
        assert_eq!(registry.render(), page);
    }

    #[test]
    fn a_gauge_follows_its_operation_and_keeps_its_type() {
        let (mut registry, now) = (Registry::default(), Instant::now());
        for (operation, value) in [("Add", 9.0), ("Set", 5.0), ("Add", 2.0), ("Sub", 0.5)] {
            let kind = MetricKind::Gauge { realtime: false, operation: operation.into() };
            registry.record(sample("level", "a", &kind, value), now).unwrap();
        }
        assert!(registry.record(sample("level", "a", &MetricKind::Counter, 1.0), now).is_err());
        assert!(registry.record(sample("le vel", "a", &MetricKind::Counter, 1.0), now).is_err());
        assert!(registry.record(sample("pods_total_count", "a", &MetricKind::Counter, 1.0), now).is_err());
        assert!(registry.render().ends_with("argo_workflows_level{step=\"a\"} 6.5\n"));
    }

    #[test]
    fn a_label_for_each_item_is_bounded_and_leaves_room_for_other_metrics() {
        let (mut registry, now) = (Registry::default(), Instant::now());
        let mut count = |name, item: usize, at| {
            registry.record(sample(name, &item.to_string(), &MetricKind::Counter, 1.0), at).is_ok()
        };
        assert_eq!((0..3000).filter(|item| count("wide", *item, now)).count(), MAX_SERIES_OF_ONE);
        assert!(count("wide", 0, now) && count("other", 0, now));
        assert!(count("wide", 5000, now + STALE));
    }
}
