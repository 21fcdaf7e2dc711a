//! The results as Markdown.

use super::targets::{Bound, Target};
use super::trials::{self, Results, Trial};
use super::{CONTENDER, grouped};

pub fn targets(targets: &[Target]) -> String {
    let row = |target: &Target| {
        let Target { measure, unit, .. } = target;
        let bound = match target.bound {
            Bound::AtMost(most) => format!("at most {most}{unit}"),
            Bound::AtLeast(least) => format!("at least {least}{unit}"),
        };
        let value = target.value.map_or(String::new(), |value| format!("{}{unit}", rounded(value)));
        let verdict = target.is_met().map_or("not measured", |met| if met { "met" } else { "**missed**" });
        format!("| {measure} | {bound} | {value} | {verdict} |\n")
    };
    format!(
        "| Measure | Target | Result | |\n|---|---|---|---|\n{}",
        targets.iter().map(row).collect::<String>()
    )
}

pub fn trials(results: &Results) -> String {
    let columns = [
        "Work",
        "Pods",
        "Contender",
        "Runs",
        "Seconds",
        "Pods a second",
        "Most at once",
        "Writes a pod",
        "Memory, MiB",
        "CPU a pod, ms",
        "PostgreSQL's",
        "API server's and etcd's",
    ];
    let measured = trials::all().into_iter().filter(|&trial| !results.runs(trial).is_empty());
    let rows: String = measured.map(|trial| format!("| {} |\n", cells(results, trial).join(" | "))).collect();
    format!("| {} |\n|{}\n{rows}", columns.join(" | "), "---|".repeat(columns.len()))
}

fn cells(results: &Results, trial: Trial) -> [String; 12] {
    let figure = |value: fn(&_) -> _| results.median(trial, value).map_or(String::new(), rounded);
    let mut pods = grouped(trial.pods);
    if results.was_cut_off(trial) {
        pods = format!("{} of {pods}", figure(|run| Some(run.pods as f64)));
    }
    let uses_database = trial.is_ours() || trial.contender == "tuned-argo";
    [
        trial.work().to_owned(),
        pods,
        trial.who().to_owned(),
        results.runs(trial).len().to_string(),
        figure(|run| Some(run.drain.map_or(run.seconds, |drain| drain.seconds))),
        figure(|run| Some(run.drain.map_or(run.rate(), |drain| drain.live_pods as f64 / drain.seconds))),
        results
            .median(trial, |run| Some(run.peak_pods? as f64))
            .map_or(String::new(), |it| grouped(it as usize)),
        figure(|run| Some(run.a_pod(run.writes? as f64))),
        figure(|run| run.mebibytes(&CONTENDER)),
        figure(|run| run.cpu(&CONTENDER)),
        if uses_database { figure(|run| run.cpu(&["postgres"])) } else { String::new() },
        figure(|run| run.cpu(&["kube-apiserver", "etcd"])),
    ]
}

/// Three digits, or all of those before the point.
fn rounded(value: f64) -> String {
    match value {
        ..1.0 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => grouped(value.round() as usize),
    }
}
