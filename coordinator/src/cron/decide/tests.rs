use super::*;
use crate::cron::child;

/// 2024-03-09T12:00:00Z, when the cron is created. Tests count in seconds from it.
const NOON: i64 = 1_709_985_600;

fn at(seconds: i64) -> Time {
    Time::from_secs(NOON + seconds)
}

fn merge(object: &mut Value, patch: &Value) {
    match patch {
        Value::Object(fields) => {
            for (field, value) in fields {
                merge(&mut object[field], value);
            }
            if let Value::Object(fields) = object {
                fields.retain(|_, value| !value.is_null());
            }
        }
        value => *object = value.clone(),
    }
}

/// A CronWorkflow and its children, as the API server would keep them.
struct World {
    cron: Value,
    children: Vec<Child>,
    leader_since: i64,
    replaced: Vec<String>,
    missed: Option<i64>,
}

impl World {
    fn new(spec: Value) -> Self {
        let metadata =
            json!({"name": "c", "namespace": "n", "uid": "u", "creationTimestamp": gofmt::rfc3339(at(0))});
        let cron = json!({"metadata": metadata, "spec": spec});
        Self { cron, children: Vec::new(), leader_since: 0, replaced: Vec::new(), missed: None }
    }

    /// Returns the ticks that fired. Without `records`, the leader dies before its patch.
    fn act(&mut self, now: i64, records: bool) -> Vec<i64> {
        let clock = Clock { now: at(now), since: at(self.leader_since), grace: Duration::from_secs(70) };
        let cron = self.cron.clone();
        let (mut pass, mut fired) = (Pass::new(&cron, self.children.clone(), clock), Vec::new());
        while let Some(Firing { tick, replaced }) = pass.next_firing() {
            self.replaced.extend(replaced.into_iter().map(|child| child.name));
            let mut workflow = child::workflow(&cron, tick);
            workflow["metadata"]["uid"] = workflow["metadata"]["name"].clone();
            let child = Child::of(&workflow).unwrap();
            self.children.push(child.clone());
            pass.fired(tick, Some(child));
            fired.push(tick.as_secs() - NOON);
        }
        self.missed = pass.missed().map(|tick| tick.as_secs() - NOON).or(self.missed);
        if records {
            pass.patch().inspect(|patch| merge(&mut self.cron, patch));
            let surplus = pass.surplus();
            self.children.retain(|child| !surplus.contains(child));
        }
        fired
    }

    fn pass(&mut self, now: i64) -> Vec<i64> {
        self.act(now, true)
    }

    fn new_leader(&mut self, now: i64) -> Vec<i64> {
        self.leader_since = now;
        self.pass(now)
    }

    fn finish(&mut self, phase: Phase) {
        for child in self.children.iter_mut().filter(|child| child.outcome.is_none()) {
            (child.outcome, child.finished_at) = (Some(phase), child.tick);
        }
    }

    fn status(&self, field: &str) -> &Value {
        &self.cron["status"][field]
    }
}

const NONE: [i64; 0] = [];

#[test]
fn coinciding_schedules_fire_once_and_every_keeps_its_beat() {
    let mut world = World::new(json!({"schedules": ["* * * * *", "@every 40s"], "schedule": "*/2 * * * *"}));
    let fired: Vec<i64> = (0..=180).flat_map(|now| world.pass(now)).collect();
    assert_eq!(fired, [40, 60, 80, 120, 160, 180]);
}

#[test]
fn ticks_follow_the_time_zone() {
    let mut world = World::new(json!({"schedule": "0 22 * * *", "timezone": "Asia/Tokyo"}));
    assert_eq!(world.pass(3599), NONE);
    assert_eq!(world.pass(3600), [3600]);
    assert_eq!(world.cron["metadata"]["annotations"][LAST_SCHEDULE], "CRON_TZ=Asia/Tokyo 0 22 * * *");
}

#[test]
fn ticks_between_two_leaders_all_fire() {
    let mut world = World::new(json!({"schedule": "@every 10s"}));
    assert_eq!(world.pass(10), [10]);
    assert_eq!(world.new_leader(35), [20, 30]);
}

#[test]
fn child_of_a_leader_that_died_is_counted_once_and_not_made_again() {
    let mut world = World::new(json!({"schedule": "* * * * *", "successfulJobsHistoryLimit": 0}));
    assert_eq!(world.act(60, false), [60]);
    world.finish(Phase::Succeeded);
    let child = world.children[0].clone();
    assert!(!is_recorded(&world.cron, &child), "a TTL has to wait");
    assert_eq!(world.new_leader(70), NONE);
    assert!(is_recorded(&world.cron, &child) && world.children.is_empty());
    assert_eq!(world.new_leader(80), NONE);
    assert_eq!(world.status("succeeded"), 1);
}

#[test]
fn tick_that_was_passed_over_stays_so_under_the_next_leader() {
    let mut world = World::new(json!({"schedule": "* * * * *", "concurrencyPolicy": "Forbid"}));
    assert_eq!([world.pass(60), world.pass(120)].concat(), [60]);
    world.finish(Phase::Succeeded);
    assert_eq!(world.new_leader(130), NONE);
    assert_eq!(world.pass(180), [180]);
}

#[test]
fn missed_ticks_need_a_starting_deadline_and_only_the_latest_runs() {
    for (deadline, has_run, expected) in [
        (0, true, vec![]),
        (599, true, vec![]),
        (601, true, vec![10_800]),
        (i64::MAX, true, vec![10_800]),
        (601, false, vec![]),
    ] {
        let mut world = World::new(json!({"schedule": "@hourly", "startingDeadlineSeconds": deadline}));
        world.pass(if has_run { 3600 } else { 0 });
        assert_eq!(world.new_leader(11_400), expected, "{deadline} {has_run}");
    }
}

#[test]
fn outage_under_one_leader_only_delays_the_tick() {
    let mut world = World::new(json!({"schedule": "@hourly"}));
    assert_eq!(world.pass(5000), [3600]);
}

#[test]
fn held_tick_fires_when_the_way_clears_inside_the_deadline() {
    for (clears_at, expected) in [(7400, vec![7200]), (7600, vec![])] {
        let mut world = World::new(json!({"schedule": "@hourly", "startingDeadlineSeconds": 300}));
        world.pass(3600);
        world.cron["spec"]["suspend"] = true.into();
        assert_eq!(world.pass(7200), NONE);
        world.cron["spec"]["suspend"] = false.into();
        assert_eq!(world.pass(clears_at), expected);
    }
}

#[test]
fn new_schedule_has_no_past() {
    let mut world = World::new(json!({"schedule": "@hourly", "startingDeadlineSeconds": 9000}));
    world.pass(3600);
    world.cron["spec"]["schedule"] = "* * * * *".into();
    assert_eq!([world.pass(3970), world.pass(3971), world.pass(4020)].concat(), [4020]);
}

#[test]
fn replace_terminates_the_active_and_does_not_wait() {
    let mut world = World::new(json!({"schedule": "* * * * *", "concurrencyPolicy": "Replace"}));
    assert_eq!([world.pass(60), world.pass(120)].concat(), [60, 120]);
    assert_eq!(world.replaced, [format!("c-{}", NOON + 60)]);
    assert_eq!(list(world.status("active")).len(), 2);
}

#[test]
fn stop_strategy_counts_errors_as_failures() {
    let mut world = World::new(
        json!({"schedule": "* * * * *", "stopStrategy": {"expression": "cronworkflow.failed >= 2"}}),
    );
    for (now, phase) in [(60, Phase::Failed), (120, Phase::Succeeded), (180, Phase::Error)] {
        assert_eq!(world.pass(now), [now]);
        world.finish(phase);
    }
    assert_eq!(world.pass(240), NONE);
    assert_eq!(world.status("phase"), "Stopped");
    assert_eq!(world.cron["metadata"]["labels"][COMPLETED], "true");
}

#[test]
fn when_sees_the_last_scheduled_time() {
    let when = "{{= cronworkflow.lastScheduledTime == nil || (now() - cronworkflow.lastScheduledTime).Seconds() > 150 }}";
    let mut world = World::new(json!({"schedule": "* * * * *", "when": when}));
    assert_eq!((1..=7).flat_map(|minute| world.pass(minute * 60)).collect::<Vec<_>>(), [60, 240, 420]);
}

#[test]
fn bad_fields_give_a_condition_and_fire_nothing() {
    for (spec, kind) in [
        (json!({"schedule": "61 * * * *"}), SPEC_ERROR),
        (json!({"schedule": "* * * * *", "timezone": "Mars/Olympus"}), SPEC_ERROR),
        (json!({"schedule": "* * * * *", "stopStrategy": {"expression": "cronworkflow.name"}}), SPEC_ERROR),
        (json!({"schedule": "* * * * *", "when": "{{cronworkflow.name}} == c"}), SUBMISSION_ERROR),
    ] {
        let mut world = World::new(spec);
        assert_eq!(world.pass(60), NONE);
        assert_eq!(world.status("conditions")[0]["type"], kind, "{}", world.cron);
    }
}

#[test]
fn history_keeps_the_newest_three_and_one() {
    let mut world = World::new(json!({"schedule": "* * * * *"}));
    for minute in 1..=8 {
        world.pass(minute * 60);
        world.finish(if minute % 3 == 0 { Phase::Error } else { Phase::Succeeded });
    }
    world.pass(481);
    let minutes: Vec<_> =
        world.children.iter().map(|child| (child.tick.unwrap().as_secs() - NOON) / 60).collect();
    assert_eq!(minutes, [5, 6, 7, 8]);
    assert_eq!((world.status("succeeded"), world.status("failed")), (&json!(6), &json!(2)));
}

#[test]
fn history_spares_a_workflow_until_argos_archive_has_it() {
    let mut world = World::new(json!({"schedule": "* * * * *", "successfulJobsHistoryLimit": 0}));
    world.pass(60);
    world.finish(Phase::Succeeded);
    for awaits_archiving in [true, false] {
        world.children[0].awaits_archiving = awaits_archiving;
        world.pass(61);
        assert_eq!(world.children.len(), usize::from(awaits_archiving));
    }
}

#[test]
fn pass_that_learns_nothing_writes_nothing() {
    let mut world = World::new(json!({"schedule": "* * * * *"}));
    world.pass(60);
    let clock = Clock { now: at(90), since: at(0), grace: Duration::from_secs(70) };
    let mut pass = Pass::new(&world.cron, world.children, clock);
    assert_eq!((pass.next_firing(), pass.patch(), pass.wake_at()), (None, None, Some(at(120))));
}

#[test]
fn a_tick_is_missed_if_an_outage_or_an_error_has_cost_it_and_not_if_its_owner_chose_so() {
    let missed = |more: Value, outage: bool| {
        let mut world = World::new(json!({"schedule": "*/10 * * * *"}));
        assert_eq!(world.pass(600), [600]);
        merge(&mut world.cron["spec"], &more);
        (601..2000).step_by(7).filter(|_| !outage).for_each(|now| _ = world.pass(now));
        world.new_leader(2000);
        world.missed
    };
    assert_eq!(missed(json!({}), true), Some(1800));
    assert_eq!(missed(json!({"startingDeadlineSeconds": 300}), true), Some(1200));
    assert_eq!(missed(json!({"when": "{{nothing}}"}), false), Some(1800));
    assert_eq!(missed(json!({"suspend": true}), true), None);
    for chosen in [
        json!({}),
        json!({"when": "false"}),
        json!({"concurrencyPolicy": "Forbid"}),
        json!({"concurrencyPolicy": "Forbid", "startingDeadlineSeconds": 30}),
    ] {
        assert_eq!(missed(chosen.clone(), false), None, "{chosen}");
    }
}
