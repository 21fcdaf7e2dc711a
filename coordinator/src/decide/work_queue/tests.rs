use serde_json::json;
use tiphys_model::labels;

use super::*;
use crate::decide::cron_starts::{AT_ONCE, AT_ONCE_A_NAMESPACE, PATIENCE};

const SECOND: Duration = Duration::from_secs(1);

fn name(name: &str) -> Name {
    let (namespace, name) = name.split_once('/').unwrap_or(("n", name));
    Name { namespace: namespace.into(), name: name.into() }
}

fn take(queue: &mut WorkQueue, now: Instant) -> Option<String> {
    queue.take(Urgency::Progress, now).ok().map(|item| item.name.name)
}

fn take_all(queue: &mut WorkQueue, now: Instant) -> Vec<String> {
    std::iter::from_fn(|| take(queue, now)).collect()
}

fn ending(requeue: Requeue) -> Reconciled {
    Reconciled { cache: Cache::default(), requeue, start: RunStart::Unknown }
}

fn fire(queue: &mut WorkQueue, child: &str, now: Instant) {
    let object = json!({"metadata": {"annotations": {labels::FIRED_BY: "1"}}});
    queue.handle_event(&name(child), WatchEvent::Seen(object.into()), now);
}

/// Takes all that it can, and starts a run for each.
fn start_crons(queue: &mut WorkQueue, now: Instant) -> Vec<String> {
    let taken = take_all(queue, now);
    for child in &taken {
        let started = Reconciled { start: RunStart::Begun, ..ending(Requeue::OnProgress(3600 * SECOND)) };
        queue.finish(&name(child), Urgency::Scheduled, started, now);
    }
    taken
}

fn burst(now: Instant) -> WorkQueue {
    let mut queue = WorkQueue::new(100, now);
    (0..1000).for_each(|index| fire(&mut queue, &format!("tick-{index:03}"), now));
    queue
}

#[test]
fn final_phases_get_a_scarce_budget_first() {
    let now = Instant::now();
    let mut queue = WorkQueue::new(1, now);
    queue.spend();
    queue.enqueue(&name("progress"), Urgency::Progress, now);
    queue.enqueue(&name("change"), Urgency::Change, now);
    queue.enqueue(&name("final"), Urgency::Final, now);
    assert_eq!(take(&mut queue, now), None);
    for (seconds, expected) in (1..).zip(["final", "change", "progress"]) {
        assert_eq!(take(&mut queue, now + seconds * SECOND).as_deref(), Some(expected));
        queue.spend();
        assert_eq!(take(&mut queue, now + seconds * SECOND), None);
    }
}

#[test]
fn a_submitted_workflow_goes_before_those_that_crons_have_just_made() {
    let now = Instant::now();
    let mut queue = WorkQueue::new(100, now);
    queue.enqueue(&name("progress"), Urgency::Progress, now);
    fire(&mut queue, "tick", now);
    let from_cron = json!({"metadata": {"labels": {labels::CRON_WORKFLOW: "c"}}});
    queue.handle_event(&name("user"), WatchEvent::Seen(from_cron.into()), now + SECOND);
    assert_eq!(take_all(&mut queue, now + SECOND), ["user", "tick", "progress"]);
}

#[test]
fn a_burst_of_crons_starts_a_few_at_a_time_and_holds_up_nothing_else() {
    let now = Instant::now();
    let mut queue = burst(now);
    let first = start_crons(&mut queue, now);
    assert_eq!(first.len(), AT_ONCE_A_NAMESPACE);
    queue.enqueue(&name("progress"), Urgency::Progress, now);
    queue.enqueue(&name("user"), Urgency::Change, now);
    assert_eq!(take_all(&mut queue, now), ["user", "progress"]);

    // Its nodes, and then its pod's UID.
    for room in [0, 1] {
        queue.handle_commit(&name(&first[0]), now);
        assert_eq!(start_crons(&mut queue, now).len(), room);
    }
    for (start, room) in [(RunStart::Unknown, 0), (RunStart::Over, 1)] {
        let published = Reconciled { start, ..ending(Requeue::OnProgress(SECOND)) };
        queue.finish(&name(&first[1]), Urgency::Progress, published, now);
        assert_eq!(start_crons(&mut queue, now).len(), room);
    }
}

#[test]
fn every_cron_starts_once_although_no_worker_is_heard_of() {
    let mut now = Instant::now();
    let (mut queue, mut started) = (burst(now), Vec::new());
    for _ in 0..1000 / AT_ONCE_A_NAMESPACE {
        started.extend(start_crons(&mut queue, now));
        assert_eq!(queue.take(Urgency::Progress, now).err(), Some(Some(now + PATIENCE)));
        now += PATIENCE;
    }
    assert_eq!(started, Vec::from_iter((0..1000).map(|index| format!("tick-{index:03}"))));
}

#[test]
fn a_crons_workflow_that_cannot_start_makes_room_at_once() {
    let now = Instant::now();
    let mut queue = burst(now);
    let taken = take_all(&mut queue, now);
    for (child, requeue) in taken.iter().zip([Requeue::Never, Requeue::Backoff, Requeue::OnProgress(SECOND)])
    {
        queue.finish(&name(child), Urgency::Scheduled, ending(requeue), now);
        assert_eq!(take_all(&mut queue, now).len(), 1, "{requeue:?}");
    }
}

#[test]
fn the_crons_of_namespaces_take_turns() {
    let now = Instant::now();
    let mut queue = burst(now);
    ["a/first", "a/second", "z/last"].iter().for_each(|child| fire(&mut queue, child, now + SECOND));
    let order = ["first", "tick-000", "last", "second"];
    assert_eq!(take_all(&mut queue, now + SECOND)[..4], order);
}

#[test]
fn a_namespace_whose_crons_are_stuck_leaves_room_for_the_others() {
    let now = Instant::now();
    let mut queue = burst(now);
    start_crons(&mut queue, now);
    (0..9).for_each(|index| fire(&mut queue, &format!("other-{index}/free"), now));
    assert_eq!(take_all(&mut queue, now), ["free"; AT_ONCE - AT_ONCE_A_NAMESPACE]);
}

#[test]
fn what_happens_during_a_reconciliation_earns_another_after_it() {
    let (now, a) = (Instant::now(), name("a"));
    let mut queue = WorkQueue::new(100, now);
    queue.enqueue(&a, Urgency::Change, now);
    assert!(take(&mut queue, now).is_some());
    queue.handle_event(&a, WatchEvent::Missing, now);
    assert_eq!(take(&mut queue, now), None);
    queue.finish(&a, Urgency::Change, ending(Requeue::Never), now);
    assert!(take(&mut queue, now).is_some());
    queue.finish(&a, Urgency::Change, ending(Requeue::Never), now);
    assert!(queue.entries.is_empty());
}

#[test]
fn progress_waits_out_the_quiet_time_and_a_final_phase_does_not() {
    let (now, a) = (Instant::now(), name("a"));
    let mut queue = WorkQueue::new(100, now);
    queue.finish(&a, Urgency::Change, ending(Requeue::OnProgress(SECOND)), now);
    queue.handle_commit(&a, now);
    assert_eq!(queue.take(Urgency::Progress, now).err(), Some(Some(now + SECOND)));
    queue.enqueue(&a, Urgency::Final, now);
    assert!(take(&mut queue, now).is_some());
    assert_eq!(take(&mut queue, now + SECOND), None);
}

#[test]
fn trouble_is_tried_again_ever_more_slowly_and_for_ever() {
    let (mut now, a) = (Instant::now(), name("a"));
    let mut queue = WorkQueue::new(100, now);
    for millis in [100, 200, 400, 800, 1600, 3000, 3000] {
        queue.finish(&a, Urgency::Final, ending(Requeue::Backoff), now);
        assert_eq!(take(&mut queue, now + Duration::from_millis(millis - 1)), None);
        now += Duration::from_millis(millis);
        assert!(take(&mut queue, now).is_some());
    }
}
