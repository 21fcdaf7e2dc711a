//! A pool, in the root shard: as many pods as its items need, and what follows when one ends.
//!
//! It never sees an item. The ledger tells it how many there are, and a pod that finds none exits by itself.
//! Its pods live as any pod does, but hold only their namespace's permit, and their rows go when they have ended.

use std::time::Duration;

use tiphys_model::pool::{Fault, PodEnd, Pool, PoolOrder, Size};
use tiphys_model::{AttemptStage, Ending, Halt, Node, Path, Phase, Role, Stage, State, TemplateId, Wait};

use super::{attempt, pod};
use crate::error::Result;
use crate::pod::Manifest;
use crate::shard::context::{Context, Step, Stop};
use crate::shard::parts::limits::Hold;
use crate::shard::{halt, start};
use crate::{Error, names, task};

/// After so many pods in a row that failed before their first item, the waiting items fail too.
const STRIKES: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// A pod that has been sent away exits at its next request, and keeps its log. One that does not is deleted.
const DISMISSAL_PATIENCE: Duration = Duration::from_secs(10);
/// A pod that has lived this long and left no word is taken to have worked.
const PROVEN_AFTER: Duration = Duration::from_secs(600);

fn state<'a>(cx: &'a Context, path: &Path) -> &'a Pool {
    let State::Pool(pool) = &cx.tree[path].state else { unreachable!("only a pool is at a pool's path") };
    pool
}

fn update(cx: &mut Context, path: &Path, change: impl FnOnce(&mut Pool)) {
    cx.tree.update(path, |node| {
        if let State::Pool(pool) = &mut node.state {
            change(pool);
        }
    });
}

fn size(cx: &Context, path: &Path) -> Size {
    path.pool_template()
        .and_then(|template| cx.limits.sizes().pool(template))
        .expect("only a pooled template has a pool")
}

pub fn handle_demand(cx: &mut Context, template: TemplateId, items: u32) {
    let (root, path) = (Path::root(), Path::pool(template));
    if cx.tree.get(&path).is_none() {
        if items == 0 || cx.tree.top().stage == Stage::Done {
            return;
        }
        let suffix = format!(".pool({}:{template})", cx.run.generation);
        let node = start::draft(cx, &root, path.clone(), &suffix, Role::Pool, None);
        let (template, state) = (Some(template), State::Pool(Box::default()));
        cx.tree.insert(Node { template, state, stage: Stage::Body, phase: Phase::Running, ..node });
        // It may be ending already.
        cx.agenda.wake(&root);
    }
    update(cx, &path, |pool| pool.demand = items);
    cx.agenda.wake(&path);
}

pub fn handle_cancelled(cx: &mut Context, pod: &Path) {
    if cx.tree.get(pod).is_some() {
        halt::raise(cx, pod, Halt::Dismiss);
    }
}

/// For a root that has no item left: sends the pods of all pools away, and waits until they have ended.
pub fn drain(cx: &mut Context) -> Step {
    let plan = &cx.program.plan;
    let pooled = (0..).zip(&plan.templates).filter(|(_, template)| template.pool.is_some());
    let paths = pooled.map(|(id, _)| Path::pool(TemplateId(id)));
    let pools: Vec<_> = paths.filter(|path| cx.tree.get(path).is_some()).collect();
    let now = cx.now;
    let undismissed: Vec<_> = pools.iter().filter(|path| state(cx, path).dismissed_at.is_none()).collect();
    // A pod may have run items, and so have their logs, before its kubelet says that it runs. Only the claims
    // tell, and the dismissal forgets those.
    let pods = undismissed.iter().flat_map(|path| cx.tree.children(path));
    let unheard: Vec<_> =
        pods.filter(|pod| pod.phase == Phase::Pending).map(|pod| pod.path.clone()).collect();
    unheard.into_iter().for_each(|pod| cx.outbox.order_pools(PoolOrder::Cancel(pod)));
    for path in undismissed {
        update(cx, path, |pool| pool.dismissed_at = Some(now));
        cx.outbox.order_pools(PoolOrder::Dismiss(cx.program.spec.revision()));
        cx.agenda.wake(path);
    }
    if pools.is_empty() { Ok(()) } else { Err(Stop::Blocked) }
}

/// For a pool, or one of its pods.
pub fn step(cx: &mut Context, path: &Path) -> Step {
    if cx.tree[path].role == Role::PoolPod {
        return step_pod(cx, path);
    }
    match state(cx, path).dismissed_at {
        None if cx.tree[path].halt.is_some() => Err(Stop::Blocked),
        None => resize(cx, path),
        Some(_) if cx.tree.unfulfilled(path) == 0 => {
            remove(cx, path, Phase::Succeeded);
            Ok(())
        }
        Some(at) => {
            cx.wait_until(path, at + DISMISSAL_PATIENCE)?;
            for pod in cx.tree.children(path).map(|pod| pod.path.clone()).collect::<Vec<_>>() {
                halt::raise(cx, &pod, Halt::Dismiss);
            }
            Err(Stop::Blocked)
        }
    }
}

fn resize(cx: &mut Context, path: &Path) -> Step {
    let (pool, size) = (state(cx, path).clone(), size(cx, path));
    let staying = cx.tree.children(path).filter(|pod| !pool.retired.contains(&pod.path));
    let is_ordered = |pod: &Node| pod.attempt().is_some_and(|it| it.stage != AttemptStage::Queued);
    let (outdated, current): (Vec<_>, Vec<_>) =
        staying.partition(|pod| is_ordered(pod) && cx.program.is_outdated(pod));
    let leaving = outdated.into_iter().chain(current.into_iter().skip(size.pods as usize));
    for pod in leaving.map(|pod| pod.path.clone()).collect::<Vec<_>>() {
        cx.outbox.order_pools(PoolOrder::Retire(pod.clone()));
        update(cx, path, |pool| pool.retired.push(pod));
    }

    let counted: Vec<_> = cx.tree.children(path).filter(|pod| !pool.cancelled.contains(&pod.path)).collect();
    let mut wanted = pool.demand.div_ceil(size.concurrency).min(size.pods) as usize;

    // Under a quota they would otherwise start one after the other, each to find nothing.
    let unstarted = counted.iter().rev().filter(|pod| pod.phase == Phase::Pending);
    let surplus = unstarted.take(counted.len().saturating_sub(wanted));
    let (surplus, count) = (surplus.map(|pod| pod.path.clone()).collect::<Vec<_>>(), counted.len());
    for pod in surplus {
        cx.outbox.order_pools(PoolOrder::Cancel(pod.clone()));
        update(cx, path, |pool| pool.cancelled.push(pod));
    }

    if pool.strikes >= STRIKES && !has_running_pod(cx, path) {
        wanted = wanted.min(1);
    }
    let missing =
        wanted.saturating_sub(count).min(size.pods.saturating_sub(cx.tree.unfulfilled(path)) as usize);
    if missing == 0 {
        return Err(Stop::Blocked);
    }
    if let Some(at) = pool.struck_at {
        let backoff = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(pool.strikes)).min(LONGEST_BACKOFF);
        cx.wait_until(path, at + backoff)?;
    }
    for index in (pool.made..).take(missing) {
        if !cx.agenda.has_fuel() {
            cx.agenda.wake_next_turn(path);
            break;
        }
        let node = start::draft(cx, path, path.child(index), &format!("({index})"), Role::PoolPod, None);
        start::spawn(cx, Node { state: State::Attempt(Box::default()), stage: Stage::Body, ..node });
        update(cx, path, |pool| pool.made += 1);
    }
    Err(Stop::Blocked)
}

fn has_running_pod(cx: &Context, pool: &Path) -> bool {
    cx.tree.children(pool).any(|pod| pod.phase == Phase::Running)
}

fn step_pod(cx: &mut Context, path: &Path) -> Step {
    match attempt::of(cx, path).stage.clone() {
        AttemptStage::Queued if cx.tree[path].halt.is_some() => close(cx, path, Ending::default(), false),
        AttemptStage::Queued if pod::awaits_its_name(cx, path) => return Err(cx.block(path, Wait::Releasing)),
        AttemptStage::Queued => {
            if cx.limits.lacked_by(&cx.tree[path], Hold::Namespace).is_some() {
                cx.wait_for_permit(path, Hold::Namespace)?;
                // That wait counts against no timeout.
                cx.tree.update(path, |node| node.started_at = cx.now);
            }
            attempt::mark_ordered(cx, path);
        }
        AttemptStage::Over { ending, is_lasting } => close(cx, path, *ending, is_lasting),
        _ => match pod::follow(cx, path, build) {
            Err(Stop::Failed(error)) => {
                let ending = Ending { phase: Phase::Error, message: error.to_string(), ..Ending::default() };
                close(cx, path, ending, true);
            }
            followed => return followed,
        },
    }
    Ok(())
}

fn build(cx: &Context, path: &Path) -> Result<Manifest> {
    let (program, node) = (&cx.program, &cx.tree[path]);
    let template = program.template_of(node);
    let request = crate::pod::Request {
        step: task::Request {
            run: &program.spec,
            plan: &program.plan,
            template,
            inputs: &node.data.inputs,
            scope: &program.global_scope(),
            capture_result: false,
            wide_folder: None,
        },
        boundary: None,
        workflow_volumes: &program.plan.spec["volumes"],
        id: &attempt::pod_id(cx, node),
        pod_name: &names::would_be_pod_name(program, node),
        node_name: &node.name,
        node_id: &names::node_id(program.name(), node),
        on_exit: false,
        deadline: None,
        avoid_hosts: &[],
        now: cx.now,
    };
    let size = template.pool.ok_or(Error::Internal("the template has no pool"))?;
    crate::pod::build(&request, crate::pod::pool_task(&request, size)?)
}

/// Settles what a pod that has ended had claimed. `is_lasting`: another would fare no better.
fn close(cx: &mut Context, path: &Path, ending: Ending, is_lasting: bool) {
    let Ending { phase, message, exit_code, interrupted, resources, parting, .. } = ending;
    let (pool, node) = (path.prefix(1), &cx.tree[path]);
    let has_worked = match &parting {
        Some(parting) => parting.has_worked,
        None => node.phase == Phase::Running && cx.now.since(node.started_at) > PROVEN_AFTER,
    };
    let (made_at, was_halted) = (node.started_at, node.halt.is_some());
    let is_refusal = attempt::of(cx, path).pod.uid.is_none() && phase == Phase::Error;
    let fault = match phase {
        Phase::Failed => Fault { phase, message, exit_code, is_refusal },
        _ => Fault { phase: Phase::Error, message, exit_code, is_refusal },
    };
    if state(cx, &pool).dismissed_at.is_none() {
        let end = PodEnd { parting: parting.map(|parting| *parting), fault: fault.clone() };
        cx.outbox.order_pools(PoolOrder::Close(path.clone(), end.into()));
    }
    attempt::update(cx, path, |attempt| attempt.resources = resources);
    remove(cx, path, if phase.is_failure() { phase } else { Phase::Succeeded });

    let (now, has_failed) = (cx.now, phase.is_failure() && !has_worked && !was_halted);
    update(cx, &pool, |pool| {
        pool.cancelled.retain(|pod| pod != path);
        pool.retired.retain(|pod| pod != path);
        if has_worked {
            (pool.strikes, pool.struck_at) = (0, None);
        } else if has_failed && pool.struck_at.is_none_or(|at| at <= made_at) {
            // A pod that was deleted or preempted says nothing of the next.
            (pool.strikes, pool.struck_at) =
                (pool.strikes + u32::from(is_lasting || !interrupted), Some(now));
        }
    });
    let is_hopeless = is_lasting || !interrupted && state(cx, &pool).strikes >= STRIKES;
    if has_failed && is_hopeless && !has_running_pod(cx, &pool) {
        let message = if is_lasting {
            fault.message
        } else {
            format!("its pool's pods keep failing: {}", fault.message)
        };
        let template = pool.pool_template().expect("it is a pool");
        cx.outbox.order_pools(PoolOrder::FailWaiting(template, Fault { message, exit_code: None, ..fault }));
    }
}

fn remove(cx: &mut Context, path: &Path, phase: Phase) {
    cx.release(path, Hold::Namespace);
    cx.tree.update(path, |node| (node.phase, node.stage) = (phase, Stage::Done));
    cx.tree.forget(path);
    cx.outbox.remove_row(path.clone());
    cx.agenda.wake(&path.prefix(path.depth() - 1));
}
