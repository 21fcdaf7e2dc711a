//! What a pod's earlier states showed, and its present one may hide. A kubelet that restarts can wipe a
//! running pod's status, and a confirmed deletion no longer says when it began.

use super::{Container, ContainerState, PodPhase, PodView};
use crate::exec;

/// The default is that of a pod whose earlier states were not all seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub reach: Reach,
    /// It was being deleted while `main` ran.
    pub deleted_while_running: bool,
}

/// How far a pod may have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// No kubelet has said anything of it.
    Waiting,
    /// A kubelet has taken it up, and has shown no start.
    Admitted,
    /// The user's code may have run.
    #[default]
    Started,
}

impl PodView {
    /// [`Self::earlier`], and what this state adds to it.
    pub fn history(&self) -> History {
        let reach = if self.shows_a_start() {
            Reach::Started
        } else if self.node_name.is_none() {
            // A pod never loses its node, so this holds whatever was missed.
            Reach::Waiting
        } else if self.start_time.is_some() && !self.has_ended() {
            self.earlier.reach.max(Reach::Admitted)
        } else {
            self.earlier.reach
        };
        let main_runs = self.containers.iter().any(|container| {
            container.name == exec::MAIN_CONTAINER
                && matches!(container.state, ContainerState::Running { .. })
        });
        let is_being_deleted = self.deletion.is_some() && !self.has_ended();
        History {
            reach,
            deleted_while_running: self.earlier.deleted_while_running || is_being_deleted && main_runs,
        }
    }

    /// Our own init container can safely run twice.
    fn shows_a_start(&self) -> bool {
        let theirs = self.init_containers.iter().filter(|container| container.name != exec::INIT_CONTAINER);
        matches!(self.phase, PodPhase::Running | PodPhase::Succeeded)
            || theirs.chain(&self.containers).any(Container::may_have_run)
    }
}

impl Container {
    pub fn may_have_run(&self) -> bool {
        match self.state {
            _ if self.known_to_runtime || self.restart_count > 0 => true,
            ContainerState::Waiting { .. } => false,
            ContainerState::Running { .. } => true,
            ContainerState::Terminated { started_at, .. } => started_at.is_some(),
        }
    }
}
