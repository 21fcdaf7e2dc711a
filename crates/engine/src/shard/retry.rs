//! `retryStrategy`: a Retry node makes attempts until one succeeds or a rule says no more.

use std::sync::Arc;
use std::time::Duration;

use tiphys_lang::plan::{Backoff, RetryStrategy};
use tiphys_lang::{duration, expr, gofmt};
use tiphys_model::{Halt, Node, NodeData, Path, Phase, Retry, Role, Stage, State, Time, Var, Wait};

use super::call::is_call_error;
use super::fanout::fanout_mut;
use super::vars::Vars;
use super::{Flow, Shard, Step, halt};
use crate::names;

/// Parts of the messages that Argo takes for passing trouble.
const TRANSIENT: [&str; 16] = [
    "exceeded quota",
    "client rate limiter Wait returned an error",
    "etcdserver: leader changed",
    "etcdserver: request timed out",
    "etcdserver: too many requests",
    "unexpected error when reading response body",
    "stream error when reading response body",
    "Connection closed by foreign host",
    "TLS handshake timeout",
    "i/o timeout",
    "connection timed out",
    "connection reset by peer",
    "http2: client connection lost",
    "http2: server sent GOAWAY and closed the connection",
    "request did not complete within requested timeout",
    "connect: connection refused",
];

/// Attempts that fail at once follow each other without pause up to this many. No pod's life holds them
/// back, so a retry without a limit would fill the database.
const UNPACED_ATTEMPTS: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

enum Decision {
    Again { not_before: Time },
    GiveUp(String),
}

impl Shard {
    pub(super) fn step_retry(&mut self, path: &Path, retry: Retry) -> Step {
        let program = self.program.clone();
        let node = &self.tree[path];
        let strategy =
            program.template_of(node).retry.as_ref().ok_or("the retry strategy is not in the plan")?;
        let Some(last) =
            retry.attempts.checked_sub(1).and_then(|last| self.tree.get(&path.child(last))).cloned()
        else {
            return match node.halt {
                Some(halt) => self.conclude_halted(path, halt),
                None => self.start_attempt(path, retry.attempts, strategy, None),
            };
        };
        if last.stage != Stage::Done {
            if last.daemoned {
                self.daemonize(path);
            }
            return Ok(Flow::Blocked);
        }
        if !last.phase.is_failure() || node.halt == Some(Halt::Dismiss) {
            return self.end_retry(path, &last, Phase::Succeeded, String::new());
        }
        let decision = match (node.halt, retry.not_before) {
            (Some(halt), _) => Decision::GiveUp(self.halted_message(halt, &last)),
            (None, Some(not_before)) => Decision::Again { not_before },
            (None, None) => self.decide(path, strategy, retry.attempts, &last)?,
        };
        match decision {
            Decision::GiveUp(message) => self.end_retry(path, &last, last.phase, message),
            Decision::Again { not_before } if self.has_come(path, not_before) => {
                self.start_attempt(path, retry.attempts, strategy, Some(&last))
            }
            Decision::Again { not_before } => {
                if retry.not_before.is_none() {
                    let wait = duration::humanize(not_before.since(last.finished_at.unwrap_or(self.now)));
                    self.tree.update(path, |node| {
                        node.state = State::Retry(Retry { not_before: Some(not_before), ..retry });
                        node.message = match pause_after(retry.attempts, &last) {
                            Some(_) => format!(
                                "Backoff for {wait}, as attempts keep failing at once: {}",
                                last.message
                            ),
                            None => format!("Backoff for {wait}"),
                        };
                    });
                }
                self.block(path, Wait::Backoff)
            }
        }
    }

    fn halted_message(&self, halt: Halt, last: &Node) -> String {
        let deadline = self.program.deadline(self.head.started_at).filter(|_| halt == Halt::Deadline);
        let overdue =
            deadline.map(|time| format!("retry exceeded workflow deadline {}", gofmt::rfc3339(time)));
        halt::stopped_message(halt).or(overdue).unwrap_or_else(|| last.message.clone())
    }

    fn decide(
        &self,
        path: &Path,
        strategy: &RetryStrategy,
        attempts: u32,
        last: &Node,
    ) -> Result<Decision, String> {
        let give_up = |message: &str| Ok(Decision::GiveUp(message.to_owned()));
        let vars = self.vars(path);
        let deadline = self.retry_deadline(path);
        if deadline.is_some_and(|deadline| self.now > deadline) {
            return give_up("Max duration limit exceeded");
        }
        let wait =
            strategy.backoff.as_ref().map(|backoff| backoff_after(attempts, backoff, &vars)).transpose()?;
        let wait = wait.max(pause_after(attempts, last));
        let not_before = wait.map_or(self.now, |wait| last.finished_at.unwrap_or(self.now) + wait);
        if deadline.is_some_and(|deadline| not_before > deadline) {
            return give_up("Backoff would exceed max duration limit");
        }
        let default = if strategy.expression.is_some() { "Always" } else { "OnFailure" };
        let allowed = match vars.render(strategy.policy.as_deref().unwrap_or(default))?.as_str() {
            "Always" => true,
            "OnFailure" => last.phase == Phase::Failed,
            "OnError" => last.phase == Phase::Error,
            "OnTransientError" => self.is_transient(&last.message),
            other => return Err(format!("{other} is not a valid RetryPolicy")),
        };
        if !allowed {
            return give_up(&last.message);
        }
        if vars
            .number("retryStrategy.limit", &strategy.limit)?
            .is_some_and(|limit| i64::from(attempts) > limit)
        {
            return give_up("No more retries left");
        }
        if let Some(expression) = &strategy.expression {
            let vars = last_retry(Some(last), "-1")
                .into_iter()
                .fold(vars, |vars, (name, value)| vars.with(name, value));
            let vars = vars.with("retries", (attempts - 1).to_string());
            let holds = expr::eval_bool(&vars.render(expression)?, &vars);
            if !holds.map_err(|error| format!("retryStrategy.expression: {error}"))? {
                return give_up("retryStrategy.expression evaluated to false");
            }
        }
        Ok(Decision::Again { not_before })
    }

    fn is_transient(&self, message: &str) -> bool {
        let pattern =
            self.program.spec.settings.transient_pattern.as_deref().filter(|pattern| !pattern.is_empty());
        TRANSIENT.iter().any(|part| message.contains(part))
            || pattern
                .and_then(|pattern| regex::Regex::new(pattern).ok())
                .is_some_and(|regex| regex.is_match(message))
    }

    /// When `backoff.maxDuration` passes for the Retry node at `path`.
    pub(super) fn retry_deadline(&self, path: &Path) -> Option<Time> {
        let node = &self.tree[path];
        let backoff = self.program.template_of(node).retry.as_ref()?.backoff.as_ref()?;
        // One that cannot be read is reported with the rest of the backoff.
        let max_duration =
            self.vars(path).duration("retryStrategy.backoff.maxDuration", &backoff.max_duration).ok()??;
        Some(self.tree.get(&path.child(0))?.started_at + max_duration)
    }

    fn start_attempt(
        &mut self,
        path: &Path,
        index: u32,
        strategy: &RetryStrategy,
        last: Option<&Node>,
    ) -> Step {
        if !self.may_start(path) {
            return Ok(Flow::Blocked);
        }
        self.tree.update(path, |node| {
            node.state = State::Retry(Retry { attempts: index + 1, not_before: None });
            node.message.clear();
        });
        let retry = &self.tree[path];
        let mut attempt =
            self.draft(path, path.child(index), &format!("({index})"), Role::Attempt, retry.site);
        attempt.template = retry.template;
        let vars = last_retry(last, "0").into_iter().chain([("retries", index.to_string())]);
        attempt.data = Arc::new(NodeData {
            vars: vars.map(|(name, value)| (name.to_owned(), Var::text(value))).collect(),
            avoid_hosts: last.filter(|_| strategy.avoid_hosts).map(failed_hosts).unwrap_or_default(),
            ..NodeData::default()
        });
        self.spawn(attempt);
        Ok(Flow::Moved)
    }

    /// A Retry node has its last attempt's outputs, and shows that attempt to its siblings.
    fn end_retry(&mut self, path: &Path, last: &Node, phase: Phase, message: String) -> Step {
        let id = ("id", names::node_id(self.program.name(), last));
        let started_at = ("startedAt", gofmt::rfc3339(last.started_at));
        let host = last.pod().and_then(|pod| pod.host.clone()).map(|host| ("hostNodeName", host));
        self.tree.update_data(path, |data| {
            data.outputs = last.data.outputs.clone();
            // Unless it was tried again for it.
            data.call_error = is_call_error(last) && message == last.message;
            data.vars.extend(
                [id, started_at]
                    .into_iter()
                    .chain(host)
                    .map(|(name, value)| (name.to_owned(), Var::text(value))),
            );
        });
        self.conclude(path, phase, message);
        Ok(Flow::Moved)
    }
}

/// Pods at or under `path` have failed on `hosts`, which the next attempt of a Steps or DAG around them
/// may have to avoid. That attempt may be in a shard above.
pub(super) fn note_failed_hosts(shard: &mut Shard, path: &Path, hosts: impl IntoIterator<Item = String>) {
    let program = shard.program.clone();
    for host in hosts.into_iter().filter(|_| program.tracks_failed_hosts) {
        let top = shard.tree.top.clone();
        for above in (top.depth()..path.depth()).map(|depth| path.prefix(depth)) {
            let node = &shard.tree[&above];
            let avoids = node.role == Role::Attempt
                && program.template_of(node).retry.as_ref().is_some_and(|retry| retry.avoid_hosts);
            if avoids && !node.data.failed_hosts.contains(&host) {
                shard.tree.update_data(&above, |data| data.failed_hosts.push(host.clone()));
            }
        }
        if shard.tree.top().fanout().is_some() {
            shard.tree.update(&top, |node| fanout_mut(node).done.failed_hosts.insert(host));
        }
    }
}

fn failed_hosts(attempt: &Node) -> Vec<String> {
    let own = attempt.pod().and_then(|pod| pod.host.as_ref());
    let mut hosts: Vec<_> =
        attempt.data.avoid_hosts.iter().chain(&attempt.data.failed_hosts).chain(own).cloned().collect();
    hosts.sort();
    hosts.dedup();
    hosts
}

/// Argo gives a missing exit code as -1 to the expression, and as 0 to the next attempt.
fn last_retry(last: Option<&Node>, no_exit_code: &str) -> [(&'static str, String); 4] {
    let seconds = last
        .map_or(0, |last| last.finished_at.unwrap_or(last.started_at).as_secs() - last.started_at.as_secs());
    let exit_code = last.and_then(|last| last.data.outputs.exit_code.as_deref()).unwrap_or(no_exit_code);
    [
        ("lastRetry.status", last.map(|last| last.phase.to_string()).unwrap_or_default()),
        ("lastRetry.message", last.map(|last| last.message.clone()).unwrap_or_default()),
        ("lastRetry.duration", seconds.to_string()),
        ("lastRetry.exitCode", exit_code.to_owned()),
    ]
}

/// The least wait after an attempt that was not a pod's, and failed within a second.
fn pause_after(attempts: u32, last: &Node) -> Option<Duration> {
    let is_instant = last.pod().is_none_or(|pod| pod.uid.is_none())
        && last.finished_at?.since(last.started_at) < Duration::from_secs(1);
    let doublings = attempts.checked_sub(UNPACED_ATTEMPTS).filter(|_| is_instant)?;
    Some(Duration::from_secs(2_u64.saturating_pow(doublings)).min(LONGEST_PAUSE))
}

fn backoff_after(attempts: u32, backoff: &Backoff, vars: &Vars) -> Result<Duration, String> {
    vars.duration("retryStrategy.backoff.maxDuration", &backoff.max_duration)?;
    let base = vars.duration("retryStrategy.backoff.duration", &backoff.duration)?.unwrap_or_default();
    let factor =
        vars.number("retryStrategy.backoff.factor", &backoff.factor)?.unwrap_or(1).clamp(1, u32::MAX.into());
    let wait = base.saturating_mul((factor as u32).saturating_pow(attempts - 1));
    Ok(vars.duration("retryStrategy.backoff.cap", &backoff.cap)?.map_or(wait, |cap| wait.min(cap)))
}
