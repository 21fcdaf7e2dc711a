//! The faults that can be done to a [`Stack`], and a seeded order for them.

use std::fmt;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::accounts;
use crate::control_plane::{CONTENDER, FLOW_SCHEMAS, flow_schema};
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
    /// [`Storm::of_errors`].
    FailWrites,
    /// [`Storm::of_throttling`].
    Throttle,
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
                let _storm = Storm::of_errors(stack)?;
                sleep(lasting);
                Ok(())
            }
            Self::Throttle => {
                let _storm = Storm::of_throttling(stack)?;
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
            Self::Throttle => f.write_str("the API server throttles"),
        }
    }
}

/// While this lives, the API server turns away Tiphys' requests in the stack's namespace. It takes the
/// server a moment to notice the start and the end.
pub struct Storm<'a> {
    stack: &'a Stack,
    /// The paths of the objects that cause it.
    causes: Vec<String>,
    _closed: Option<Port>,
}

/// The users that a storm strikes: the two servers, and the floor that stands in for them.
const STRUCK: [&str; 3] = [accounts::USERS[0], accounts::USERS[1], CONTENDER];

impl<'a> Storm<'a> {
    /// 500 for every write of a pod or a Workflow, from an admission webhook on a loopback port where
    /// nothing listens.
    pub fn of_errors(stack: &'a Stack) -> Result<Self> {
        let (closed, name) = (Port::reserve()?, format!("errors-{}", stack.namespace()));
        let webhook = json!({
            "name": "down.loadtest.tiphys.io",
            "clientConfig": {"url": format!("https://{}", closed.address())},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": stack.namespace()}},
            "matchConditions": [
                {"name": "tiphys", "expression": format!("request.userInfo.username in {STRUCK:?}")},
            ],
            "rules": [{
                "apiGroups": ["", "argoproj.io"], "apiVersions": ["*"], "resources": ["pods", "workflows"],
                "operations": ["CREATE", "UPDATE", "DELETE"],
            }],
        });
        let mut storm = Self { stack, causes: Vec::new(), _closed: Some(closed) };
        let collection = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
        storm.cause(collection, &name, &json!({"metadata": {"name": name}, "webhooks": [webhook]}))?;
        Ok(storm)
    }

    /// 429 for every request that arrives while another is served, from a priority level without seats.
    pub fn of_throttling(stack: &'a Stack) -> Result<Self> {
        let name = format!("throttled-{}", stack.namespace());
        let limited = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
        let level = json!({"metadata": {"name": name}, "spec": {"type": "Limited", "limited": limited}});
        let mut storm = Self { stack, causes: Vec::new(), _closed: None };
        storm.cause("/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations", &name, &level)?;
        storm.cause(FLOW_SCHEMAS, &name, &flow_schema(&name, &STRUCK, stack.namespace(), &name, 100))?;
        Ok(storm)
    }

    fn cause(&mut self, collection: &str, name: &str, object: &Value) -> Result<()> {
        self.stack.api().create(collection, object)?;
        self.causes.push(format!("{collection}/{name}"));
        Ok(())
    }
}

impl Drop for Storm<'_> {
    fn drop(&mut self) {
        for path in self.causes.iter().rev() {
            if let Err(error) = self.stack.api().delete(path) {
                eprintln!("the storm goes on: {error:#}");
            }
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
        self.deck = vec![Fault::KillDatabase, Fault::KillApiServer, Fault::FailWrites, Fault::Throttle];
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
        let deal = |seed| Schedule::new(seed, 2, 3).take(30).collect::<Vec<_>>();
        assert_eq!(deal(1), deal(1));
        assert_ne!(deal(1), deal(2));
        for round in deal(1).chunks(15) {
            assert!(round.contains(&Fault::KillDatabase) && round.contains(&Fault::KillApiServer));
            assert!(round.iter().any(|fault| matches!(fault, Fault::Pause(Target::Worker(_)))));
        }
    }
}
