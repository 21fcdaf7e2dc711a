//! The pipeline that every call of a template takes: when, slot, inputs, locks, memoize, retry, body,
//! hooks, and telling the parent.

use tiphys_lang::plan::{Body, Site, Target, Template};
use tiphys_lang::{tags, when};
use tiphys_model::{
    Boundary, Halt, Key, Lineage, Node, Path, Phase, Retry, Role, SiteId, Stage, State, TemplateId, Text,
};

use super::items::Item;
use super::limits::{Hold, boundary_path};
use super::vars::Vars;
use super::{Flow, Shard, Step, halt, reopen, retry};
use crate::Program;

/// Argo's limit on templates that call templates.
const MAX_NESTING: u16 = 100;

/// How often one step may fail in one shard while it is nested too deep. A template that calls itself
/// twice would otherwise try 2^100 times.
const MAX_TOO_DEEP: u32 = 100;

impl Program {
    /// The template of a node that is past `Stage::Inputs`.
    pub(crate) fn template_of(&self, node: &Node) -> &Template {
        &self.plan[node.template.expect("a node with a body has a template")]
    }

    pub(crate) fn site_of(&self, node: &Node) -> &Site {
        &self.plan[node.site.expect("a call has a site")]
    }
}

/// The state in which a template's own work begins.
pub(super) fn body_state(template: &Template) -> State {
    match template.body {
        Body::Steps(_) => State::Steps { group: 0 },
        Body::Dag(_) => State::Dag,
        Body::Suspend { .. } => State::Suspend { until: None },
        _ => State::Pod(Box::default()),
    }
}

/// A message may quote a `when` or an argument, and so a large value, once for every item.
fn shortened(message: String) -> String {
    const MAX_BYTES: usize = 64 << 10;
    if message.len() <= MAX_BYTES {
        return message;
    }
    [&message[..message.floor_char_boundary(MAX_BYTES - Text::CUT_MARK.len())], Text::CUT_MARK].concat()
}

/// Whether the call itself went wrong: its arguments, a lock, its outputs, or a pod that was refused.
/// In Argo that is an error of the step's whole group.
pub(super) fn is_call_error(node: &Node) -> bool {
    node.phase == Phase::Error
        && match &node.state {
            State::Skipped => true,
            State::Pod(pod) => pod.uid.is_none(),
            _ => node.data.call_error,
        }
}

/// Ends a node whose step has gone wrong.
pub(super) fn fail_call(shard: &mut Shard, path: &Path, cause: String) {
    if !matches!(shard.tree[path].state, State::Skipped | State::Pod(_)) {
        shard.tree.update_data(path, |data| data.call_error = true);
    }
    shard.conclude(path, Phase::Error, cause);
}

impl Shard {
    /// A child of `parent` that is not in the tree yet. Its name is the parent's, then `suffix`.
    pub(super) fn draft(
        &self,
        parent: &Path,
        path: Path,
        suffix: &str,
        role: Role,
        site: Option<SiteId>,
    ) -> Node {
        let parent = &self.tree[parent];
        let mut lineage = Lineage { on_exit: parent.lineage.on_exit || role == Role::Exit, ..parent.lineage };
        if matches!(role, Role::Group | Role::Task) {
            let (depth, name_len) = (parent.path.depth() as u16, parent.name.len() as u32);
            lineage.boundary = Some(Boundary { depth, name_len, width: parent.lineage.width });
            lineage.nesting += 1;
        }
        Node {
            path,
            name: format!("{}{suffix}", parent.name),
            role,
            site,
            template: match site.map(|site| &self.program.plan[site].target) {
                Some(Target::Template(template)) => Some(*template),
                Some(Target::Named { .. }) => None,
                None => parent.template,
            },
            lineage,
            started_at: self.now,
            halt: halt::inherited(parent.halt, role),
            ..Node::default()
        }
    }

    /// Puts a node in the tree and takes it as far as it goes, so that the tree grows depth first.
    pub(super) fn spawn(&mut self, node: Node) {
        let path = node.path.clone();
        self.fuel.nodes = self.fuel.nodes.saturating_sub(1);
        self.fuel.spend(node.name.len());
        self.tree.insert(node);
        self.step(&path);
    }

    /// Makes a node that never runs.
    pub(super) fn spawn_ended(&mut self, node: Node, phase: Phase, message: String) {
        let message = shortened(message);
        self.fuel.spend(message.len());
        self.spawn(Node { phase, message, stage: Stage::Hooks, finished_at: Some(self.now), ..node });
    }

    /// Starts a step or a task of `parent`, unless it has to wait for a slot.
    pub(super) fn start_site(
        &mut self,
        parent: &Path,
        index: u32,
        site: SiteId,
        role: Role,
        waiting: u32,
    ) -> bool {
        let program = self.program.clone();
        let node =
            self.draft(parent, parent.child(index), &step_suffix(self, parent, site), role, Some(site));
        if program.plan[site].items.is_some() {
            self.start_loop(node);
            return true;
        }
        let Some(node) = self.unless_skipped(node, None) else { return true };
        if let Some(slots) = self.limit(&node, Hold::Slot)
            && !self.has_room(&slots, parent, &node.path, waiting, 1)
        {
            return false;
        }
        if self.should_offer_single(&node) {
            self.start_single(node);
        } else {
            self.spawn(Node { stage: Stage::Slot, ..node });
        }
        true
    }

    /// Gives the node back if its `when` holds. Otherwise it is made, and has ended.
    pub(super) fn unless_skipped(&mut self, node: Node, item: Option<&Item>) -> Option<Node> {
        let site = self.program.site_of(&node);
        match skip_reason(site, &self.caller_vars(&node).with_item(item)) {
            Ok(None) => return Some(node),
            Ok(Some(reason)) => self.spawn_ended(node, Phase::Skipped, reason),
            Err(cause) => self.spawn_ended(node, Phase::Error, cause),
        }
        None
    }

    pub(super) fn step_once(&mut self, path: &Path) -> Step {
        let node = &self.tree[path];
        if self.head.reopening.is_some() {
            return self.step_reopening(path);
        }
        match (node.stage, &node.state) {
            (Stage::Done, _) => Ok(Flow::Blocked),
            (Stage::Hooks, _) if reopen::waits_for_turn(self, node) => Ok(Flow::Blocked),
            (Stage::Hooks, _) => Ok(self.step_hooks(path)),
            (Stage::Remember, _) => self.step_remember(path),
            (_, State::Root(stage)) => self.step_root(*stage),
            (Stage::Body, State::Steps { group }) => self.step_steps(path, *group),
            (Stage::Body, State::Group) => self.step_group(path),
            (Stage::Body, State::Dag) => self.step_dag(path),
            (Stage::Body, State::Fanout(_)) => self.step_fanout(path),
            (Stage::Body, State::Retry(retry)) => self.step_retry(path, retry.clone()),
            (Stage::Body, State::Pod(_)) => self.step_pod(path),
            (Stage::Body, State::Suspend { until }) => self.step_suspend(path, *until),
            (Stage::Body, State::Skipped) => Err("the node has no template".into()),
            (stage, _) => self.step_before_body(path, stage),
        }
    }

    fn step_before_body(&mut self, path: &Path, stage: Stage) -> Step {
        let program = self.program.clone();
        let node = &self.tree[path];
        if reopen::waits_for_turn(self, node) {
            return Ok(Flow::Blocked);
        }
        let is_call = !matches!(node.state, State::Group | State::Fanout(_));
        if !is_call || node.halt.is_some() && self.tree.children(path).next().is_some() {
            return self.enter_body(path);
        }
        if let Some(halt) = node.halt {
            return self.conclude_halted(path, halt);
        }
        let next = match stage {
            Stage::Slot => {
                let takes_slot = matches!(node.role, Role::Step | Role::Task | Role::Item);
                if takes_slot && !self.acquire(path, Hold::Slot) {
                    return Ok(Flow::Blocked);
                }
                Stage::Inputs
            }
            Stage::Inputs => {
                let template = self.resolve_target(path)?;
                if !self.resolve_inputs(path, &program.plan[template])? {
                    return Ok(Flow::Blocked);
                }
                self.choose_state(path, &program.plan[template]);
                // The Retry node above an attempt has the locks, and has looked in the cache.
                if self.tree[path].role == Role::Attempt { Stage::Body } else { Stage::Locks }
            }
            Stage::Locks => {
                let template = program.template_of(node);
                if !self.lock(path, &template.locks)? {
                    return self.unless_timed_out(path, template);
                }
                Stage::Recall
            }
            _ => match self.recall(path)? {
                Some(flow) => return Ok(flow),
                None => Stage::Body,
            },
        };
        if next == Stage::Body {
            return self.enter_body(path);
        }
        self.tree.update(path, |node| node.stage = next);
        Ok(Flow::Moved)
    }

    fn resolve_target(&mut self, path: &Path) -> Result<TemplateId, String> {
        let node = &self.tree[path];
        if node.lineage.nesting >= MAX_NESTING {
            end_runaway_recursion(self, path);
            return Err(format!("Maximum recursion depth exceeded: templates may nest {MAX_NESTING} deep"));
        }
        let template = match (node.template, &self.program.site_of(node).target) {
            (Some(template), _) | (None, &Target::Template(template)) => return Ok(template),
            (None, Target::Named { name, candidates }) => {
                let item = self.item_of(node);
                let name = self.caller_vars(node).with_item(item.as_ref()).render(name)?;
                *candidates.get(&name).ok_or_else(|| format!("template {name} not found"))?
            }
        };
        self.tree.update(path, |node| node.template = Some(template));
        Ok(template)
    }

    fn choose_state(&mut self, path: &Path, template: &Template) {
        self.tree.update(path, |node| match node.state {
            State::Skipped if template.retry.is_some() && node.role != Role::Attempt => {
                node.state = State::Retry(Retry::default());
            }
            State::Skipped => node.state = body_state(template),
            // It was reopened, and goes on where it was.
            _ => {}
        });
    }

    /// For a node that waits for its locks.
    fn unless_timed_out(&mut self, path: &Path, template: &Template) -> Step {
        let limit = self.pending_limit(path, template)?.filter(|_| self.tree.unfulfilled(path) == 0);
        if limit.is_some_and(|limit| self.has_come(path, limit)) {
            self.conclude(path, Phase::Failed, "timeout".into());
            return Ok(Flow::Moved);
        }
        Ok(Flow::Blocked)
    }

    pub(super) fn enter_body(&mut self, path: &Path) -> Step {
        self.tree.update(path, |node| {
            node.stage = Stage::Body;
            if node.pod().is_none() {
                node.phase = Phase::Running;
            }
        });
        if self.tree.unfulfilled(path) > 0 {
            let reopened = self.tree.children(path).filter(|child| child.stage != Stage::Done);
            for child in reopened.map(|child| child.path.clone()).collect::<Vec<_>>() {
                self.step(&child);
            }
        }
        Ok(Flow::Moved)
    }

    /// Gives a node its final phase.
    pub(super) fn conclude(&mut self, path: &Path, phase: Phase, message: String) {
        let now = self.now;
        let remember =
            phase == Phase::Succeeded && self.tree[path].data.memo.as_ref().is_some_and(|memo| !memo.hit);
        self.tree.update(path, |node| {
            (node.phase, node.message) = (phase, shortened(message));
            node.finished_at.get_or_insert(now);
            node.stage = if remember { Stage::Remember } else { Stage::Hooks };
        });
        let scratch = self.tree.scratch(path);
        (scratch.asked, scratch.answer, scratch.dag, scratch.gathered) = (false, None, None, None);
        self.shorten_backlog(path);
        self.release(path, Hold::Unscheduled);
        if !remember {
            self.release(path, Hold::Parallelism);
        }
        self.permits.unshare(&Key::Template(path.clone()));
        self.export_globals(path);
        self.emit_metrics(path, true);
        if phase.is_failure() {
            let host = self.tree[path].pod().and_then(|pod| pod.host.clone());
            retry::note_failed_hosts(self, path, host);
            self.fail_fast(path);
        }
        self.wake(path);
    }

    /// The node and its hooks have ended: tells the parent, and lets go of what nothing will read again.
    pub(super) fn finish(&mut self, path: &Path) {
        self.release(path, Hold::Slot);
        self.fulfil(path, |node| node.stage = Stage::Done);
        let node = &self.tree[path];
        let (role, daemoned, boundary) = (node.role, node.daemoned, boundary_path(node));
        // A group's steps are read until its template ends, and a fan-out's items may be daemons.
        if !matches!(node.state, State::Group | State::Fanout(_) | State::Root(_)) {
            let skip = usize::from(role != Role::Item);
            for below in self.tree.subtree(path).skip(skip).map(|node| node.path.clone()).collect::<Vec<_>>()
            {
                self.tree.retire(&below);
            }
        }
        if let Some(boundary) = boundary.filter(|_| daemoned) {
            self.wake(&boundary);
        }
    }

    /// Makes a change after which the node is fulfilled, and tells its parent if it was not before.
    pub(super) fn fulfil(&mut self, path: &Path, change: impl FnOnce(&mut Node)) {
        let known = self.tree[path].is_fulfilled();
        self.tree.update(path, change);
        let Some(parent) = path.parent().filter(|_| *path != self.tree.top) else { return };
        match self.tree[path].role {
            Role::Item if !known => self.count_item(&parent, path),
            Role::Task if !known => self.count_task(&parent, path),
            _ => {}
        }
        self.wake(&parent);
    }

    /// A daemon is ready, so what follows may start.
    pub(super) fn daemonize(&mut self, path: &Path) {
        if !self.tree[path].daemoned {
            self.release(path, Hold::Locks);
            self.fulfil(path, |node| node.daemoned = true);
        }
    }

    /// Whether every daemon under `path` has ended. Those that have not are killed.
    pub(super) fn dismiss_daemons(&mut self, path: &Path) -> bool {
        let daemons = self.tree.daemons_under(path);
        for daemon in &daemons {
            self.halt(daemon, Halt::Dismiss);
        }
        daemons.is_empty()
    }
}

/// The node at `path` is nested too deep. If that keeps happening, the run starts nothing more.
fn end_runaway_recursion(shard: &mut Shard, path: &Path) {
    let calls = shard.tree[path].site.and_then(|site| shard.tree.summary.steps.get(&site));
    if calls.is_none_or(|calls| calls.get(Phase::Error) < MAX_TOO_DEEP) {
        return;
    }
    shard.head.broken.get_or_insert(format!(
        "Maximum recursion depth exceeded {MAX_TOO_DEEP} times: templates may nest {MAX_NESTING} deep"
    ));
    // A halt stops short of hooks, so each around the node needs its own.
    for depth in shard.tree.top.depth()..path.depth() {
        let above = path.prefix(depth);
        if above == shard.tree.top || above.index().is_none() {
            shard.halt(&above, Halt::FailFast);
        }
    }
}

/// What a step or task adds to the name of its `parent`, a group or a DAG.
pub(super) fn step_suffix(shard: &Shard, parent: &Path, site: SiteId) -> String {
    let (name, parent) = (&shard.program.plan[site].name, &shard.tree[parent]);
    let frame = boundary_path(parent).filter(|_| parent.role == Role::Group);
    let vars = shard.vars(frame.as_ref().unwrap_or(&parent.path)).before_steps();
    format!(".{}", vars.render(name).as_ref().unwrap_or(name))
}

/// Whether the `when` of a loop is false whatever the item.
pub(super) fn skips_all_items(site: &Site, vars: &Vars) -> bool {
    let Some(Ok(condition)) = site.when.as_ref().map(|condition| vars.render(condition)) else {
        return false;
    };
    tags::references(&condition).is_ok_and(|left| left.is_empty())
        && matches!(when::evaluate(&condition), Ok(false))
}

/// Argo's message for a site whose `when` is false.
fn skip_reason(site: &Site, vars: &Vars) -> Result<Option<String>, String> {
    let Some(condition) = &site.when else { return Ok(None) };
    let condition = vars.render(condition)?;
    let holds = condition.is_empty() || when::evaluate(&condition).map_err(|error| error.to_string())?;
    Ok((!holds).then(|| format!("when '{condition}' evaluated false")))
}
