//! The workflow itself: lock, main tree, drain, exit handler, drain. The barrier comes after.

use tiphys_model::{Halt, Head, Node, Path, Phase, Query, Role, RootStage, Stage, State, Time, Var};

use super::pool;
use crate::Program;
use crate::rows::is_call_error;
use crate::shard::context::{Context, Step, Stop};
use crate::shard::vars::{FAILURES, STATUS};
use crate::shard::{end, halt, hooks, locks, start};

/// The head of a new run's root shard.
pub fn root_head(program: &Program, now: Time) -> Head {
    let top = Node {
        name: program.name().to_owned(),
        started_at: now,
        stage: Stage::Locks,
        state: State::Root(RootStage::Locks),
        ..Node::default()
    };
    Head { top, generation: program.spec.generation, started_at: now, ..Head::default() }
}

pub fn step(cx: &mut Context, stage: RootStage) -> Step {
    let root = &Path::root();
    if stage > RootStage::Locks
        && cx.tree.top().halt < Some(Halt::Deadline)
        && let Some(deadline) = cx.limits.sizes().deadline(cx.run.started_at)
    {
        if deadline <= cx.now {
            halt::raise(cx, root, Halt::Deadline);
        } else {
            cx.agenda.wake_at(root, deadline);
        }
    }
    let next = match stage {
        RootStage::Locks => return lock(cx, root),
        RootStage::Main => run_entry(cx, root).map(|()| RootStage::Failures)?,
        RootStage::Failures => list_failures(cx, root).map(|()| RootStage::Exit)?,
        RootStage::Exit => {
            cx.wait_while_paused(root)?;
            hooks::run_to_end(cx, root)?;
            pool::drain(cx)?;
            let (phase, message) = judge(cx, root);
            finish(cx, root, phase, message);
            return Ok(());
        }
    };
    cx.tree.update(root, |node| node.state = State::Root(next));
    Ok(())
}

fn lock(cx: &mut Context, root: &Path) -> Step {
    let program = cx.program.clone();
    match cx.tree.top().halt {
        None => locks::wait_for(cx, root, &program.plan.locks)?,
        // A reopened tree has to wind down. A new one has nothing to clean up after.
        Some(_) if cx.tree.get(&root.child(0)).is_some() => {}
        Some(halt) => {
            finish(cx, root, Phase::Failed, halt::result(halt, false).1);
            return Ok(());
        }
    }
    cx.run.started_at = cx.now;
    cx.tree.update(root, |node| (node.state, node.started_at) = (State::Root(RootStage::Main), cx.now));
    cx.set_message(root, "");
    start::enter_body(cx, root);
    Ok(())
}

/// Until the main tree has ended.
fn run_entry(cx: &mut Context, root: &Path) -> Step {
    let path = root.child(0);
    let Some(entry) = cx.tree.get(&path) else {
        cx.wait_to_start_child(root)?;
        start::spawn(cx, start::draft(cx, root, path, "", Role::Entry, Some(cx.program.plan.entry)));
        return Err(Stop::Blocked);
    };
    if entry.stage != Stage::Done {
        if entry.daemoned {
            halt::raise(cx, &path, Halt::Dismiss);
        }
        return Err(Stop::Blocked);
    }
    let status = match entry.phase {
        _ if cx.run.broken.is_some() => Phase::Error,
        phase if phase.is_failure() => phase,
        _ => Phase::Succeeded,
    };
    cx.tree.update_data(root, |data| data.vars.insert(STATUS.into(), Var::text(status.as_str())));
    Ok(())
}

/// Until `workflow.failures` is known, if it is needed.
fn list_failures(cx: &mut Context, root: &Path) -> Step {
    if !cx.program.plan.reads_failures || cx.tree.top().halt >= Some(Halt::Terminate) {
        return Ok(());
    }
    loop {
        let after = cx.tree.scratch(root).failures.as_ref().and_then(|failures| failures.last_path());
        let page = cx.wait_for_nodes(root, || Query::Failures { after })?;
        if page.is_empty() {
            break;
        }
        cx.tree.scratch_mut(root).failures.get_or_insert_default().add(&cx.program, page)?;
    }
    let failures = cx.tree.scratch_mut(root).failures.take().unwrap_or_default();
    cx.tree.update_data(root, |data| data.vars.insert(FAILURES.into(), Var::text(failures.into_text())));
    Ok(())
}

/// A failed exit handler, or a hook that could not run, fails a workflow that had succeeded, and changes no other.
fn judge(cx: &Context, root: &Path) -> (Phase, String) {
    let parts = [root.child(0), root.exit()];
    match parts.iter().filter_map(|path| cx.tree.get(path)).find(|node| node.phase.is_failure()) {
        // Argo's words, with the space that only the second has.
        Some(node) if is_call_error(node) => {
            let lead = if node.role == Role::Entry {
                "entry template execution"
            } else {
                "exit template execution "
            };
            (node.phase, format!("error in {lead}: {}", node.message))
        }
        Some(node) => (node.phase, node.message.clone()),
        None => cx.tree[root].data.hook_failure.clone().unwrap_or((Phase::Succeeded, String::new())),
    }
}

fn finish(cx: &mut Context, root: &Path, phase: Phase, message: String) {
    let (phase, message) = match (&cx.run.broken, cx.tree.top().halt.and_then(halt::stopped_message)) {
        (Some(cause), _) => (Phase::Error, cause.clone()),
        (None, Some(stopped)) if phase.is_failure() => (phase, stopped),
        _ => (phase, message),
    };
    end::conclude(cx, root, phase, message);
    end::finish(cx, root);
}
