//! The scheduler of the one local node: it gives each started pod a supervisor, so many at a time,
//! and fails a pod whose supervisor died.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use futures::StreamExt;
use serde_json::Value;
use tiphys_cluster::{Kind, Objects, Selection, Watched};
use tiphys_model::labels;
use tokio::process::Command;
use tokio::task::JoinSet;

use crate::files::{Key, blocking};
use crate::{Files, StateDir, list, pods, supervisor, text};

/// How often a supervisor that is not our child is looked at, and a failed start tried again.
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Node {
    pub state: StateDir,
    /// The program that calls [`supervisor::main`] when given [`supervisor::COMMAND`].
    pub program: PathBuf,
    /// Daemons do not count: they end only after the steps that use them, which must find room.
    pub max_pods: usize,
}

#[derive(Clone)]
struct Pod {
    key: Key,
    uid: String,
    daemon: bool,
}

#[derive(PartialEq)]
enum Stage {
    Queued,
    Supervised,
}

impl Node {
    /// Runs until it is dropped. The pods run on after that.
    pub async fn run(self) {
        let unreleased = Selection { labels: labels::SLOT.into(), ..Selection::default() };
        let mut events = Files::new(&self.state).watch(Kind::Pod, unreleased);
        let mut known = HashMap::new();
        let mut queue = VecDeque::<Pod>::new();
        let (mut steps, mut daemons) = (JoinSet::new(), JoinSet::new());
        loop {
            tokio::select! {
                Some(_) = steps.join_next() => {}
                Some(_) = daemons.join_next() => {}
                Some(event) = events.next() => match event {
                    Watched::Seen(object) => {
                        let Some((pod, has_node)) = runnable(&object) else {
                            known.remove(text(&object["metadata"]["uid"]));
                            continue;
                        };
                        if known.contains_key(&pod.uid) {
                            continue;
                        }
                        if has_node || pod.daemon {
                            known.insert(pod.uid.clone(), Stage::Supervised);
                            let set = if pod.daemon { &mut daemons } else { &mut steps };
                            set.spawn(self.clone().run_to_end(pod, has_node));
                        } else {
                            known.insert(pod.uid.clone(), Stage::Queued);
                            queue.push_back(pod);
                        }
                    }
                    Watched::Left(object) => drop(known.remove(text(&object["metadata"]["uid"]))),
                    Watched::ListStarted | Watched::ListEnded => {}
                },
            }
            while steps.len() < self.max_pods
                && let Some(pod) = queue.pop_front()
            {
                if let Some(stage) = known.get_mut(&pod.uid).filter(|stage| **stage == Stage::Queued) {
                    *stage = Stage::Supervised;
                    steps.spawn(self.clone().run_to_end(pod, false));
                }
            }
        }
    }

    /// Returns when the pod has ended. `adopted`: an earlier `tiphys run` started it.
    async fn run_to_end(self, pod: Pod, adopted: bool) {
        let mut seen_alive = !adopted;
        loop {
            if !adopted && let Err(error) = self.supervise(&pod).await {
                tracing::warn!(pod = pod.key.name, %error, "cannot start a pod, and will try again");
            }
            while supervisor::is_alive(&self.state, &pod.uid) {
                seen_alive = true;
                tokio::time::sleep(PAUSE).await;
            }
            let (state, pod) = (self.state.clone(), pod.clone());
            match blocking(move || supervisor::fail_if_abandoned(&state, &pod.key, &pod.uid, seen_alive))
                .await
            {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => tracing::warn!(%error, "cannot record a pod's end, and will try again"),
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn supervise(&self, pod: &Pod) -> std::io::Result<()> {
        let mut command = Command::new(&self.program);
        command.arg0("tiphys").arg(supervisor::COMMAND).arg(self.state.path());
        command.args([&pod.key.namespace, &pod.key.name, &pod.uid]);
        // In a group of its own Ctrl-C does not reach it, and with no pipes nobody waits for it.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let status = command.status().await?;
        if status.success() {
            Ok(())
        } else {
            Err(std::io::Error::other(format!("its supervisor ended: {status}")))
        }
    }
}

/// The pod, and whether it has a node already, if it has no gate and has not ended.
fn runnable(object: &Value) -> Option<(Pod, bool)> {
    let view = pods::view(object).ok()?;
    let key = Key::new(Kind::Pod, &view.namespace, &view.name).ok()?;
    let daemon = object["metadata"]["annotations"][labels::DAEMON] == "true";
    let may_run = list(&object["spec"]["schedulingGates"]).is_empty() && !view.has_ended();
    may_run.then(|| (Pod { key, uid: view.uid, daemon }, view.node_name.is_some()))
}
