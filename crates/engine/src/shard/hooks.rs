//! Lifecycle hooks, which run beside their owner, and exit handlers, which run after it.

use tiphys_lang::expr;
use tiphys_lang::plan::{Hook, Site};
use tiphys_model::{Halt, Node, Path, Phase, Role, RootStage, Stage, State};

use super::call::is_call_error;
use super::limits::Hold;
use super::tree::Tree;
use super::{Flow, Shard, halt};
use crate::{Program, names};

/// The site whose hooks belong to `node`, and whether its lifecycle hooks and its exit handler do.
///
/// As in Argo, a loop of steps has both on each item. A loop of tasks has its lifecycle hooks on the
/// group, and its exit handler on each item and on the group.
fn hooks_of<'a>(
    program: &'a Program,
    node: &Node,
    parent_role: Option<Role>,
) -> Option<(&'a Site, bool, bool)> {
    if node.role == Role::Root {
        return (node.phase != Phase::Pending).then(|| (&program.plan[program.plan.entry], true, true));
    }
    let site = &program.plan[node.site?];
    match (node.role, &node.state) {
        (_, State::Skipped) | (Role::Entry | Role::Attempt | Role::Hook | Role::Exit, _) => None,
        (Role::Task, State::Fanout(_)) => {
            let mut reads = site.exit.iter().flat_map(|exit| &program.plan[exit.site].reads);
            Some((site, true, !reads.any(|name| name == "item" || name.starts_with("item."))))
        }
        (_, State::Fanout(_)) => None,
        (Role::Item, _) => Some((site, parent_role == Some(Role::Step), true)),
        _ => Some((site, true, true)),
    }
}

/// Argo lets a DAG go on whatever became of a task's exit handler.
fn is_exit_of_task(tree: &Tree, owner: &Path, role: Role) -> bool {
    let site = owner.parent().filter(|_| tree[owner].role == Role::Item);
    role == Role::Exit && tree[site.as_ref().unwrap_or(owner)].role == Role::Task
}

/// What the ended hooks of `owner` mean for it. A hook that ran and failed means nothing.
fn hook_failure(tree: &Tree, owner: &Path, hooks: u32) -> Option<(Phase, String)> {
    // The workflow's exit handler is judged as its entrypoint is.
    let exit = (tree[owner].role != Role::Root).then(|| owner.exit());
    let nodes = (0..hooks).map(|index| owner.hook(index)).chain(exit).filter_map(|path| tree.get(&path));
    nodes.filter(|hook| hook.phase.is_failure()).find_map(|hook| match hook.halt {
        Some(halt) if halt >= Halt::Deadline => Some(halt::outcome(halt, false)),
        _ if is_call_error(hook) && !is_exit_of_task(tree, owner, hook.role) => {
            Some((Phase::Error, format!("{}: {}", names::local_name(hook), hook.message)))
        }
        _ => None,
    })
}

fn note_failure(tree: &mut Tree, owner: &Path, failure: Option<(Phase, String)>) {
    if failure.is_some() && tree[owner].data.hook_failure.is_none() {
        tree.update_data(owner, |data| data.hook_failure = failure);
    }
}

impl Shard {
    fn hooks_at<'a>(&self, program: &'a Program, path: &Path) -> (&'a [Hook], Option<&'a Hook>) {
        let node = &self.tree[path];
        // The top of a child shard is a copy of a node whose hooks run in the parent.
        if *path == self.tree.top && node.role != Role::Root {
            return (&[], None);
        }
        let fanout = path.parent().filter(|_| node.role == Role::Item);
        match hooks_of(program, node, fanout.map(|fanout| self.tree[&fanout].role)) {
            Some((site, lifecycle, exit)) => {
                (if lifecycle { &site.hooks } else { &[] }, site.exit.as_ref().filter(|_| exit))
            }
            None => (&[], None),
        }
    }

    /// Starts each lifecycle hook of a node whose expression has become true.
    pub(super) fn fire_hooks(&mut self, path: &Path) {
        let program = self.program.clone();
        if self.head.reopening.is_some() || self.tree.get(path).is_none_or(|node| node.stage < Stage::Body) {
            return;
        }
        for (index, hook) in (0..).zip(self.hooks_at(&program, path).0) {
            let suffix = format!(".hooks.{}", program.plan[hook.site].name);
            self.start_hook(path, path.hook(index), &suffix, Role::Hook, hook);
            let reads_clock = |text: &String| text.contains("workflow.duration") || text.contains("now");
            if self.tree.get(&path.hook(index)).is_none() && hook.expression.as_ref().is_some_and(reads_clock)
            {
                self.step_again_soon(path);
            }
        }
    }

    fn start_hook(&mut self, owner: &Path, path: Path, suffix: &str, role: Role, hook: &Hook) {
        let halted = halt::inherited(self.tree[owner].halt, role).is_some();
        // As in Argo, a daemon that its template has outlived gets no hooks.
        let is_dismissed = self.tree[owner].halt == Some(Halt::Dismiss);
        if halted || is_dismissed || self.tree.get(&path).is_some() || self.is_paused(owner) {
            return;
        }
        let node = self.draft(owner, path, suffix, role, Some(hook.site));
        let item = self.item_of(&node);
        let vars = self.caller_vars(&node).with_item(item.as_ref());
        let judge =
            |text: &String| expr::eval_bool(&vars.render(text)?, &vars).map_err(|error| error.to_string());
        let is_over =
            self.tree[owner].phase.is_terminal() || self.tree[owner].state == State::Root(RootStage::Exit);
        match hook.expression.as_ref().map_or(Ok(true), judge) {
            Ok(true) => self.spawn(node),
            // Until its owner ends, an expression may just be early for an output.
            Err(cause) if is_over => {
                let cause = format!("the expression of {} failed: {cause}", names::local_name(&node));
                if is_exit_of_task(&self.tree, owner, role) {
                    self.spawn_ended(node, Phase::Error, cause);
                } else {
                    note_failure(&mut self.tree, owner, Some((Phase::Error, cause)));
                }
            }
            Ok(false) | Err(_) => {}
        }
    }

    /// Runs the hooks of a node that has ended, then its exit handler, and says whether all have ended.
    pub(super) fn run_hooks(&mut self, path: &Path) -> bool {
        let program = self.program.clone();
        let (hooks, exit) = self.hooks_at(&program, path);
        if (!hooks.is_empty() || exit.is_some()) && self.is_held_back(path) {
            return false;
        }
        self.fire_hooks(path);
        let running = (0..hooks.len() as u32).filter(|&index| !self.has_ended(&path.hook(index))).count();
        if running > 0 {
            return false;
        }
        if let Some(exit) = exit {
            self.start_hook(path, path.exit(), ".onExit", Role::Exit, exit);
            if !self.has_ended(&path.exit()) {
                return false;
            }
        }
        if !hooks.is_empty() || exit.is_some() {
            let failure = hook_failure(&self.tree, path, hooks.len() as u32);
            note_failure(&mut self.tree, path, failure);
        }
        true
    }

    /// A hook that is a daemon is done with once it is ready.
    fn has_ended(&mut self, hook: &Path) -> bool {
        let Some(node) = self.tree.get(hook).filter(|node| node.stage != Stage::Done) else { return true };
        if node.daemoned {
            self.halt(hook, Halt::Dismiss);
        }
        false
    }

    pub(super) fn step_hooks(&mut self, path: &Path) -> Flow {
        // Only an error leaves a node here with children at work. It ends once they have drained.
        if self.tree.unfulfilled(path) > 0 {
            self.halt(path, Halt::Stop);
            return Flow::Blocked;
        }
        // The workflow's locks go at the barrier.
        if self.tree[path].role != Role::Root {
            self.release(path, Hold::Locks);
            if !self.run_hooks(path) {
                return Flow::Blocked;
            }
        }
        // A step's group takes the error of its hook. A task has no group, so it takes it itself.
        if let Node { role: Role::Task, data, .. } = &self.tree[path]
            && let Some((Phase::Error, cause)) = data.hook_failure.clone()
        {
            self.tree.update(path, |node| (node.phase, node.message) = (Phase::Error, cause));
        }
        self.finish(path);
        Flow::Moved
    }
}
