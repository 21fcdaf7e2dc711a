//! The faults that can be done to a [`Stack`], and a seeded order for them.

use std::fmt;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::ports::Port;
use crate::proxy::Condition;
use crate::stack::{Link, Server, Stack};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Coordinator(usize),
    Worker(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// `kill -9`, and a new process afterwards.
    Kill(Target),
    /// SIGTERM, and a new process afterwards.
    Terminate(Target),
    /// SIGSTOP, and SIGCONT afterwards.
    Pause(Target),
    /// Needs a stack with proxies.
    Break(Target, Link, Condition),
    /// Needs a stack with its own database.
    KillDatabase,
    /// Needs a stack with its own control plane. Every watch expires.
    KillApiServer,
    /// The API server answers each of Tiphys' writes of a pod or a Workflow with 500.
    FailWrites,
}

impl Fault {
    /// Does the damage, lets it last, and repairs it.
    pub fn inject(self, stack: &Stack, lasting: Duration) -> Result<()> {
        match self {
            Self::Kill(target) => {
                target.server(stack).kill();
                sleep(lasting);
                target.server(stack).restart()
            }
            Self::Terminate(target) => {
                target.server(stack).terminate()?;
                sleep(lasting);
                target.server(stack).restart()
            }
            Self::Pause(target) => {
                target.server(stack).pause();
                sleep(lasting);
                target.server(stack).resume();
                Ok(())
            }
            Self::Break(target, link, condition) => {
                target.server(stack).set_link(link, condition)?;
                sleep(lasting);
                target.server(stack).set_link(link, Condition::Healthy)
            }
            Self::KillDatabase => stack.restart_database(lasting),
            Self::KillApiServer => stack.restart_api_server(lasting),
            Self::FailWrites => {
                let _failing = FailingWrites::start(stack)?;
                sleep(lasting);
                Ok(())
            }
        }
    }
}

impl Target {
    fn server(self, stack: &Stack) -> &Server {
        match self {
            Self::Coordinator(index) => stack.coordinator(index),
            Self::Worker(index) => stack.worker(index),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Coordinator(index) => write!(f, "coordinator-{index}"),
            Self::Worker(index) => write!(f, "worker-{index}"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kill(target) => write!(f, "kill -9 of {target}"),
            Self::Terminate(target) => write!(f, "SIGTERM to {target}"),
            Self::Pause(target) => write!(f, "SIGSTOP of {target}"),
            Self::Break(target, link, condition) => write!(f, "link of {target} to {link:?}: {condition:?}"),
            Self::KillDatabase => f.write_str("kill -9 of PostgreSQL"),
            Self::KillApiServer => f.write_str("kill -9 of the API server"),
            Self::FailWrites => f.write_str("the API server fails every write"),
        }
    }
}

/// While this lives, the API server answers 500 to Tiphys' writes in the stack's namespace.
///
/// It is an admission webhook on a loopback port where nothing listens: a common cause in production too.
pub struct FailingWrites<'a> {
    stack: &'a Stack,
    path: String,
    _closed: Port,
}

impl<'a> FailingWrites<'a> {
    /// The API server takes a moment to notice.
    pub fn start(stack: &'a Stack) -> Result<Self> {
        const COLLECTION: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
        let (closed, name) = (Port::reserve()?, format!("fail-writes-{}", stack.namespace()));
        let webhook = json!({
            "name": "down.loadtest.tiphys.io",
            "clientConfig": {"url": format!("https://{}", closed.address())},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": stack.namespace()}},
            "matchConditions": [
                {"name": "tiphys", "expression": format!("request.userInfo.username == {:?}", stack.user())},
            ],
            "rules": [{
                "apiGroups": ["", "argoproj.io"], "apiVersions": ["*"], "resources": ["pods", "workflows"],
                "operations": ["CREATE", "UPDATE", "DELETE"],
            }],
        });
        stack.api().create(COLLECTION, &json!({"metadata": {"name": name}, "webhooks": [webhook]}))?;
        Ok(Self { stack, path: format!("{COLLECTION}/{name}"), _closed: closed })
    }
}

impl Drop for FailingWrites<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.stack.api().delete(&self.path) {
            eprintln!("writes go on failing: {error:#}");
        }
    }
}

/// An endless order of faults. It deals every kind once, shuffled, before it repeats one.
pub struct Schedule {
    random: StdRng,
    coordinators: usize,
    workers: usize,
    deck: Vec<Fault>,
}

impl Schedule {
    pub fn new(seed: u64, coordinators: usize, workers: usize) -> Self {
        Self { random: StdRng::seed_from_u64(seed), coordinators, workers, deck: Vec::new() }
    }

    fn refill(&mut self) {
        self.deck = vec![Fault::KillDatabase, Fault::KillApiServer, Fault::FailWrites];
        self.add(self.workers, Target::Worker, &[Link::Database, Link::Kubernetes]);
        self.add(self.coordinators, Target::Coordinator, &[Link::Database, Link::Kubernetes, Link::Workers]);
        self.deck.shuffle(&mut self.random);
    }

    fn add(&mut self, servers: usize, target: fn(usize) -> Target, links: &[Link]) {
        if servers == 0 {
            return;
        }
        for fault in [Fault::Kill, Fault::Terminate, Fault::Pause] {
            self.deck.push(fault(target(self.random.random_range(0..servers))));
        }
        for &link in links {
            let condition = if self.random.random() { Condition::Cut } else { Condition::Stalled };
            self.deck.push(Fault::Break(target(self.random.random_range(0..servers)), link, condition));
        }
    }
}

impl Iterator for Schedule {
    type Item = Fault;

    fn next(&mut self) -> Option<Fault> {
        if self.deck.is_empty() {
            self.refill();
        }
        self.deck.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_replays_its_faults_and_each_round_has_every_kind() {
        let deal = |seed| Schedule::new(seed, 2, 3).take(28).collect::<Vec<_>>();
        assert_eq!(deal(1), deal(1));
        assert_ne!(deal(1), deal(2));
        for round in deal(1).chunks(14) {
            assert!(round.contains(&Fault::KillDatabase) && round.contains(&Fault::KillApiServer));
            assert!(round.iter().any(|fault| matches!(fault, Fault::Pause(Target::Worker(_)))));
        }
    }
}
