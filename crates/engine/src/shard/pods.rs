//! Pod nodes: ordering the pod, and taking in what becomes of it.
//!
//! The pod is created with a gate on. The order to start it is given only by a node that has its UID,
//! and actions follow their commit, so no pod runs whose UID is not stored.

use std::time::Duration;

use tiphys_lang::plan::Template;
use tiphys_model::exec;
use tiphys_model::pod::{Attempt, Closing, Collected, Ending, PodRef, PodView};
use tiphys_model::{
    Answer, Discard, Due, Halt, Head, Node, OwedLog, Path, Phase, PodState, Query, Role, Stage, State, Time,
    Values, Wait,
};

use super::limits::{Hold, boundary_path};
use super::{Flow, Shard, Step, halt, refusal};
use crate::pod::{self, Request, Verdict};
use crate::{Action, Note, PodEvent, Want, names};

/// What the worker has been told about a node's pod since the load, and what it has told us.
#[derive(Debug, Default)]
pub(super) struct Order {
    sent: Option<Sent>,
    /// An earlier owner of the shard may have created it.
    maybe_exists: bool,
    wait: Option<Wait>,
    /// When the grace period of its deletion ends.
    overdue_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sent {
    Create,
    Start,
    Cancel,
    Stop,
    Kill,
}

/// Whether a gated pod with this attempt and UID may yet be started. `node` is the row at its path.
pub fn expects_pod(node: Option<&Node>, head: &Head, attempt: &Attempt, uid: &str) -> bool {
    let pod = node.filter(|node| node.stage == Stage::Body).and_then(Node::pod);
    attempt.generation == head.generation
        && pod.is_some_and(|pod| {
            pod.incarnation == attempt.incarnation && pod.uid.as_deref().is_none_or(|own| own == uid)
        })
}

/// The pod of a node that has ordered one and not seen it end.
fn ordered_pod(node: &Node) -> Option<&PodState> {
    node.pod().filter(|pod| node.stage == Stage::Body && pod.ordered && !pod.has_ended())
}

/// `killed` is what the node ends as if we killed its pod. One that had finished by then keeps its result.
fn overruled(ending: Ending, killed: Option<(Phase, String)>, template: &Template) -> Ending {
    match killed {
        Some((phase, message)) if ending.interrupted || template.daemon => {
            Ending { phase, message, ..ending }
        }
        _ => ending,
    }
}

impl Shard {
    /// The pods whose UID is known, and whose end is not.
    pub fn pods(&self) -> impl Iterator<Item = (Attempt, PodRef)> {
        self.tree
            .nodes()
            .filter(|node| ordered_pod(node).is_some())
            .filter_map(|n| Some((self.attempt(n), self.pod_ref(n)?)))
    }

    pub(super) fn restore_orders(&mut self) {
        let ordered = self.tree.nodes().filter(|node| ordered_pod(node).is_some());
        for path in ordered.map(|node| node.path.clone()).collect::<Vec<_>>() {
            self.tree.scratch(&path).order.maybe_exists = true;
        }
    }

    fn attempt(&self, node: &Node) -> Attempt {
        Attempt {
            run: self.commit.run,
            shard: self.commit.shard,
            generation: self.head.generation,
            incarnation: node.pod().map_or(0, |pod| pod.incarnation),
            path: node.path.clone(),
        }
    }

    pub(super) fn pod_ref(&self, node: &Node) -> Option<PodRef> {
        Some(PodRef { uid: node.pod()?.uid.clone()?, name: names::pod_name(&self.program, node)? })
    }

    fn pod_name(&self, path: &Path) -> String {
        names::pod_name(&self.program, &self.tree[path]).expect("a pod node has a template")
    }

    fn pod(&self, path: &Path) -> &PodState {
        self.tree[path].pod().expect("only pod nodes have pods")
    }

    fn update_pod(&mut self, path: &Path, change: impl FnOnce(&mut PodState)) {
        self.tree.update(path, |node| {
            if let State::Pod(pod) = &mut node.state {
                change(pod);
            }
        });
    }

    pub(super) fn step_pod(&mut self, path: &Path) -> Step {
        if let Some((phase, message)) = self.pod(path).collecting.clone() {
            return self.collect(path, phase, message);
        }
        if let Some(Closing::KeepingLogs { phase, message }) = self.pod(path).closing.as_deref() {
            return self.keep_logs(path, *phase, message.clone());
        }
        if !self.pod(path).ordered {
            return self.order_pod(path);
        }
        let program = self.program.clone();
        let template = program.template_of(&self.tree[path]);
        // The same text was read when the pod was ordered. An error now must not end a node whose pod runs.
        let has_result = self.pod(path).closing.is_some();
        if self.tree[path].phase == Phase::Pending
            && !has_result
            && !self.is_dying(path)
            && let Ok(Some(limit)) = self.pending_limit(path, template)
            && self.has_come(path, limit)
        {
            self.update_pod(path, |pod| pod.timed_out = true);
        }
        let uid = self.pod(path).uid.clone();
        if let Some(uid) = uid.clone().filter(|_| self.is_beyond_hope(path)) {
            return self.abandon(path, uid);
        }
        let dying = self.is_dying(path);
        // A delete takes the pod's logs with it. Only a delete reaches a pod that has no node, and only a
        // delete has a grace period for `terminate --force` to wait out.
        let owes_log = || {
            (has_result || self.tree[path].phase == Phase::Running)
                && self.tree[path].halt != Some(Halt::Abandon)
                && pod::archives_logs(&program.spec, &program.plan, template)
        };
        let sent = match (&uid, dying) {
            (Some(_), false) if has_result => Sent::Stop,
            (Some(_), true) if owes_log() => Sent::Stop,
            (None, false) => Sent::Create,
            (Some(_), false) => Sent::Start,
            (None, true) => Sent::Cancel,
            (Some(_), true) => Sent::Kill,
        };
        if self.tree.scratch(path).order.sent != Some(sent) {
            let want = match (uid, dying) {
                (Some(uid), _) if sent == Sent::Stop => Want::Stopped { uid },
                (uid, true) => Want::Killed { uid },
                (Some(uid), false) => Want::Started { uid },
                (None, false) => {
                    let maybe_exists = std::mem::take(&mut self.tree.scratch(path).order.maybe_exists);
                    let manifest = Box::new(self.with_request(path, template, pod::build)?);
                    self.fuel.spend(manifest.bytes());
                    Want::Created { manifest, maybe_exists }
                }
            };
            self.tree.scratch(path).order.sent = Some(sent);
            self.send(path, want);
        }
        let wait = self.tree.scratch(path).order.wait.unwrap_or(Wait::Creating);
        self.block(
            path,
            if (dying || has_result) && wait != Wait::Unreachable { Wait::Draining } else { wait },
        )
    }

    fn send(&mut self, path: &Path, want: Want) {
        self.actions.push(Action::Pod {
            attempt: self.attempt(&self.tree[path]),
            name: self.pod_name(path),
            want,
        });
    }

    fn order_pod(&mut self, path: &Path) -> Step {
        let program = self.program.clone();
        if let Some(halt) = self.tree[path].halt {
            return self.conclude_halted(path, halt);
        }
        self.pending_limit(path, program.template_of(&self.tree[path]))?;
        // The pod that this one replaces has its name until it is released.
        if self.pod(path).incarnation > 0 && self.unreleased.values().any(|name| *name == self.pod_name(path))
        {
            return self.block(path, Wait::Releasing);
        }
        if self.is_held_back(path)
            || !self.acquire(path, Hold::Parallelism)
            || !self.acquire(path, Hold::Unscheduled)
        {
            return Ok(Flow::Blocked);
        }
        // Argo makes no node until it has room, so that wait counts against no timeout.
        let now = self.now;
        if self.pod(path).incarnation == 0 && self.tree[path].data.locks.is_empty() {
            self.tree.update(path, |node| node.started_at = now);
        }
        self.update_pod(path, |pod| pod.ordered = true);
        Ok(Flow::Moved)
    }

    fn with_request<T>(
        &self,
        path: &Path,
        template: &Template,
        make: impl FnOnce(&Request) -> Result<T, String>,
    ) -> Result<T, String> {
        let (program, node) = (&self.program, &self.tree[path]);
        let site = program.site_of(node);
        let boundary = boundary_path(node).map(|path| self.tree.get(&path).unwrap_or(self.tree.top()));
        let avoid_hosts =
            [Some(node), boundary].into_iter().flatten().flat_map(|node| node.data.avoid_hosts.clone());
        let scope = self.vars(path);
        make(&Request {
            run: &program.spec,
            plan: &program.plan,
            template,
            boundary: site.owner.map(|owner| &program.plan[owner]),
            workflow_volumes: &super::volumes::around(self, node),
            attempt: &self.attempt(node),
            pod_name: &self.pod_name(path),
            node_name: &node.name,
            node_id: &names::node_id(program.name(), node),
            inputs: &node.data.inputs,
            scope: &scope,
            capture_result: site.result_read
                || template.metrics.iter().any(|m| m.value.contains("outputs.result")),
            on_exit: node.lineage.on_exit,
            workflow_deadline: program.deadline(self.head.started_at).filter(|_| !node.lineage.on_exit),
            timeout_at: scope
                .duration("timeout", &template.timeout)?
                .map(|timeout| node.started_at + timeout),
            retry_deadline: path
                .parent()
                .filter(|_| node.role == Role::Attempt)
                .and_then(|up| self.retry_deadline(&up)),
            avoid_hosts: &avoid_hosts.collect::<Vec<_>>(),
            now: self.now,
        })
    }

    /// When a node that is still Pending times out.
    pub(super) fn pending_limit(&self, path: &Path, template: &Template) -> Result<Option<Time>, String> {
        let vars = self.vars(path);
        let limits = [
            vars.duration("timeout", &template.timeout)?,
            vars.duration("pendingTimeout", &template.pending_timeout)?,
        ];
        Ok(limits.into_iter().flatten().min().map(|limit| self.tree[path].started_at + limit))
    }

    fn is_dying(&self, path: &Path) -> bool {
        self.tree[path].halt.is_some_and(Halt::kills) || self.pod(path).timed_out
    }

    /// Under `terminate --force`: its node is unreachable, or it has outlived its grace period.
    fn is_beyond_hope(&mut self, path: &Path) -> bool {
        let Order { wait, overdue_at, .. } = self.tree.scratch(path).order;
        self.tree[path].halt == Some(Halt::Abandon)
            && (wait == Some(Wait::Unreachable) || overdue_at.is_some_and(|time| self.has_come(path, time)))
    }

    fn abandon(&mut self, path: &Path, uid: String) -> Step {
        self.send(path, Want::Abandoned { uid });
        let host = self.pod(path).host.as_deref().unwrap_or("its node");
        let message = format!("abandoned by terminate --force: the pod may still be running on {host}");
        self.let_go(path);
        self.end_pod(path, Phase::Failed, message);
        Ok(Flow::Moved)
    }

    pub(super) fn on_pod_event(&mut self, attempt: &Attempt, event: PodEvent) {
        let path = &attempt.path;
        let Some(pod) =
            self.tree.get(path).filter(|node| self.attempt(node) == *attempt).and_then(ordered_pod)
        else {
            return;
        };
        match (event, &pod.uid) {
            (PodEvent::Created { uid }, None) => {
                self.update_pod(path, |pod| pod.uid = Some(uid));
                self.set_message(path, "");
                self.tree.scratch(path).order.wait = None;
            }
            (PodEvent::NameTaken, None) => {
                self.update_pod(path, |pod| pod.suffix += 1);
                self.tree.scratch(path).order.sent = None;
            }
            (PodEvent::Rejected(message), None) => self.end_pod(path, Phase::Error, message),
            (PodEvent::Rejected(message), Some(_)) => self.hold_up(path, Wait::Api, &message),
            (PodEvent::Delayed { quota, message }, _) => {
                self.hold_up(path, if quota { Wait::Quota } else { Wait::Api }, &message);
            }
            (PodEvent::Seen(view), Some(uid)) if view.uid == *uid => self.on_sighting(path, &view),
            (PodEvent::Gone { uid }, own) if uid == *own && (uid.is_some() || self.is_dying(path)) => {
                let (phase, message) = self.killed_as(path).unwrap_or((Phase::Error, "pod deleted".into()));
                match self.take_result(path) {
                    Some(ending) => self.on_ending(path, ending),
                    None => self.end_pod(path, phase, message),
                }
            }
            _ => return,
        }
        self.wake(path);
    }

    fn hold_up(&mut self, path: &Path, wait: Wait, message: &str) {
        self.tree.scratch(path).order.wait = Some(wait);
        self.set_message(path, message);
    }

    /// What the node ends as if we killed its pod.
    fn killed_as(&self, path: &Path) -> Option<(Phase, String)> {
        let halted = self.tree[path].halt.filter(|halt| halt.kills());
        let timed_out = self.pod(path).timed_out.then(|| (Phase::Failed, "timeout".to_owned()));
        timed_out.or(halted.map(|halt| halt::outcome(halt, self.pod(path).uid.is_some())))
    }

    fn on_sighting(&mut self, path: &Path, view: &PodView) {
        let program = self.program.clone();
        let template = program.template_of(&self.tree[path]);
        let mut seen = self.pod(path).clone();
        let verdict = pod::assess(view, template, &mut seen.signs);
        seen.host = view.node_name.clone().or(seen.host);
        seen.ip = view.ip.clone().filter(|_| template.daemon).or(seen.ip);
        seen.progress = view.progress.as_deref().and_then(exec::parse_progress).or(seen.progress);
        seen.selected_for_gc =
            view.has_ended() && program.pod_gc.as_ref().is_some_and(|gc| gc.selects(&view.labels));
        if seen != *self.pod(path) {
            self.update_pod(path, |pod| *pod = seen);
        }
        if view.node_name.is_some() {
            self.release(path, Hold::Unscheduled);
        }
        let replaceable = self.pod(path).replaced < program.spec.settings.replacements;
        // The result that was committed stands, whatever stopping the pod has made of its status.
        if view.has_ended()
            && let Some(mut ending) = self.take_result(path)
        {
            // Sidecars count for as long as they have run.
            if let Verdict::Ended(last) = verdict
                && !last.resources.is_empty()
            {
                ending.resources = last.resources;
            }
            return self.on_ending(path, ending);
        }
        match (verdict, self.killed_as(path)) {
            (Verdict::Live { .. }, _) if view.gated => {}
            (Verdict::Finished(_), _) if self.pod(path).closing.is_some() => {}
            (Verdict::Finished(ending), killed) => {
                let closing = Closing::Stopping(overruled(ending, killed, template));
                self.update_pod(path, |pod| pod.closing = Some(Box::new(closing)));
                self.set_message(
                    path,
                    "the step has ended, and the pod's other containers are being stopped",
                );
            }
            (Verdict::Live { phase, message, wait, ready }, _) => {
                let order = &mut self.tree.scratch(path).order;
                (order.wait, order.overdue_at) = (Some(wait), view.deletion.map(|deletion| deletion.at));
                self.set_message(path, &message);
                // A sighting may be stale, and a restarted kubelet may call a running pod Pending.
                if self.tree[path].phase < phase {
                    self.tree.update(path, |node| node.phase = phase);
                }
                if ready && template.daemon {
                    self.daemonize(path);
                }
            }
            (Verdict::NeverRan | Verdict::TurnedAway { .. }, Some((phase, message))) => {
                self.let_go(path);
                self.end_pod(path, phase, message);
            }
            (Verdict::NeverRan, None) => self.replace(path, 0, String::new()),
            (Verdict::TurnedAway { reason, ending }, None)
                if replaceable && self.tree[path].halt.is_none() =>
            {
                self.replace(path, 1, format!("Pod auto-restarting due to {reason}: {}", ending.message));
                self.actions.push(Action::Note(Note::PodReplaced(reason)));
            }
            (Verdict::TurnedAway { ending, .. } | Verdict::Ended(ending), killed) => {
                self.on_ending(path, overruled(ending, killed, template));
            }
        }
    }

    /// Makes the pod again, since it never ran. That uses none of the node's retries.
    fn replace(&mut self, path: &Path, turned_away: u32, message: String) {
        self.let_go(path);
        self.discard(path, Due::Now, Duration::ZERO);
        self.tree.scratch(path).order = Order::default();
        self.update_pod(path, |pod| {
            let (incarnation, replaced) = (pod.incarnation + 1, pod.replaced + turned_away);
            *pod = PodState { incarnation, replaced, suffix: pod.suffix, ..PodState::default() };
        });
        self.tree.update(path, |node| (node.phase, node.message) = (Phase::Pending, message));
    }

    /// The result that the step had before its pod ended.
    fn take_result(&mut self, path: &Path) -> Option<Ending> {
        let Some(Closing::Stopping(ending)) = self.pod(path).closing.as_deref().cloned() else { return None };
        self.update_pod(path, |pod| pod.closing = None);
        Some(ending)
    }

    fn on_ending(&mut self, path: &Path, ending: Ending) {
        let (program, phase, message) = (self.program.clone(), ending.phase, ending.message);
        self.let_go(path);
        if pod::archives_logs(&program.spec, &program.plan, program.template_of(&self.tree[path])) {
            self.update_pod(path, |pod| pod.logs_owed = ending.started);
        }
        self.update_pod(path, |pod| (pod.exit_code, pod.resources) = (ending.exit_code, ending.resources));
        self.tree
            .update(path, |node| node.finished_at = ending.finished_at.map(|time| time.max(node.started_at)));
        if !ending.members.is_empty() {
            self.tree.update_data(path, |data| data.members = ending.members);
        }
        match ending.outputs {
            Collected::Nothing => self.end_with(path, phase, message, Values::default()),
            Collected::Inline(outputs) => self.end_with(path, phase, message, outputs),
            Collected::Uploaded => self.update_pod(path, |pod| pod.collecting = Some((phase, message))),
        }
    }

    fn collect(&mut self, path: &Path, phase: Phase, message: String) -> Step {
        let attempt = self.attempt(&self.tree[path]);
        let (outputs, failure) = match self.ask(path, || Query::Upload(attempt)) {
            None => return Ok(Flow::Blocked),
            Some(Answer::Upload(Some(bytes))) => pod::read_upload(&bytes)?,
            Some(Answer::Upload(None)) => {
                return Err("the outputs that the pod uploaded are not in the database".into());
            }
            Some(other) => return Err(refusal(other)),
        };
        let failure = failure.filter(|_| phase == Phase::Succeeded);
        let (phase, message) = failure.map_or((phase, message), |cause| (Phase::Failed, cause));
        self.update_pod(path, |pod| pod.collecting = None);
        self.end_with(path, phase, message, outputs);
        Ok(Flow::Moved)
    }

    fn end_with(&mut self, path: &Path, phase: Phase, message: String, outputs: Values) {
        let exit_code = self.pod(path).exit_code.map(|code| code.to_string());
        let is_archived = |container: &String| outputs.artifact(&format!("{container}-logs")).is_some();
        self.update_pod(path, |pod| pod.logs_owed.retain(|container| !is_archived(container)));
        let (phase, message) = match self.set_outputs(path, Values { exit_code, ..outputs }) {
            Ok(()) => (phase, message),
            Err(cause) => (Phase::Error, cause),
        };
        if self.pod(path).logs_owed.is_empty() {
            self.collect_pod(path, phase);
            self.end_pod(path, phase, message);
        } else {
            self.update_pod(path, |pod| {
                pod.closing = Some(Box::new(Closing::KeepingLogs { phase, message }))
            });
        }
    }

    /// The node ends only after this, so that neither `podGC` nor the deletion of the Workflow comes first.
    fn keep_logs(&mut self, path: &Path, phase: Phase, mut message: String) -> Step {
        let (program, node) = (self.program.clone(), &self.tree[path]);
        let owed = |request: &Request| {
            let log = |container: &String| {
                let artifact = pod::log_artifact(request, container)?;
                Ok(OwedLog { container: container.clone(), artifact, since: node.started_at })
            };
            self.pod(path).logs_owed.iter().map(log).collect()
        };
        let answer = match (self.with_request(path, program.template_of(node), owed), self.pod_ref(node)) {
            (Err(cause), _) => Some(Answer::Refused(cause)),
            (Ok(logs), Some(pod)) if node.halt != Some(Halt::Abandon) => {
                self.ask(path, || Query::KeepLogs { pod, logs })
            }
            _ => Some(Answer::Refused("abandoned by terminate --force".into())),
        };
        let (archived, trouble) = match answer {
            None => return Ok(Flow::Blocked),
            Some(Answer::LogsKept { archived, trouble }) => (archived, trouble),
            Some(other) => (Vec::new(), Some(refusal(other))),
        };
        self.tree.update_data(path, |data| data.outputs.artifacts.extend(archived));
        self.update_pod(path, |pod| (pod.closing, pod.logs_owed) = (None, Vec::new()));
        match trouble {
            None => self.collect_pod(path, phase),
            // The pod has the only copy, so `podGC` spares it.
            Some(cause) => {
                let gap = if message.is_empty() { "" } else { "; " };
                message = format!("{message}{gap}its log was not archived: {cause}");
            }
        }
        self.end_pod(path, phase, message);
        Ok(Flow::Moved)
    }

    /// Applies `podGC` to a pod whose node ends in this phase.
    fn collect_pod(&mut self, path: &Path, phase: Phase) {
        let program = self.program.clone();
        let template = program.template_of(&self.tree[path]);
        // A daemon that has served its turn was killed, so its pod has not succeeded.
        let succeeded = phase == Phase::Succeeded && !template.daemon;
        if let Some(gc) = &program.pod_gc
            && self.pod(path).selected_for_gc
            && let Some(due) = gc.due(succeeded)
        {
            self.discard(path, due, gc.delay);
        }
    }

    fn end_pod(&mut self, path: &Path, phase: Phase, message: String) {
        if self.pod(path).uid.is_some() {
            self.actions.push(Action::Note(Note::PodEnded(phase)));
        }
        self.conclude(path, phase, message);
    }

    /// Owes the pod its release, from the commit that has its result until the worker reports it done.
    fn let_go(&mut self, path: &Path) {
        if let Some(pod) = self.pod_ref(&self.tree[path]) {
            self.unreleased.insert(pod.uid.clone(), pod.name.clone());
            self.actions.push(Action::Release(pod));
        }
    }

    pub(super) fn discard(&mut self, path: &Path, due: Due, delay: Duration) {
        if let Some(PodRef { name, uid }) = self.pod_ref(&self.tree[path]) {
            self.commit.discards.push(Discard {
                namespace: self.program.namespace().into(),
                name,
                uid,
                due,
                delay,
            });
        }
    }

    pub(super) fn on_released(&mut self, uid: &str) {
        if self.unreleased.remove(uid).is_some() {
            for path in self.waits.paths_under(Wait::Releasing, &self.tree.top).cloned().collect::<Vec<_>>() {
                self.wake(&path);
            }
        }
    }
}
