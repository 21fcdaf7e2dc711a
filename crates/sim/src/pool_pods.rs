//! The executors in the pods of pools, each around the real `Window`, and what strikes them.
//!
//! An item does what its variable `DO` says, in the commands of a pod's script.

use std::collections::BTreeMap;
use std::time::Duration;

use tiphys_model::exec::{self, Item, Report, Task};
use tiphys_model::pod::{PodId, PodView};
use tiphys_model::pool::{Cut, ItemResult, Runner, Sequence};
use tiphys_model::{Time, pod};
use tiphys_pool::{Reply, Request, Window};

use crate::cluster::{Pod, PodWrite, Script, kubelet};
use crate::event::Event;
use crate::network::{LONGEST_FAULT_MS, RequestFate};
use crate::options::{Options, Sabotage};
use crate::rng::Rng;
use crate::world::World;

pub enum ToPoolPod {
    Alarm,
    /// To the request with this turn. `None` is its timeout.
    Reply(u64, Option<Reply>),
    ItemExits(Sequence),
    Deadline(Sequence),
    Strike(Strike),
}

#[derive(Clone, Copy)]
pub enum Strike {
    /// From the API.
    CutOff(Duration),
    Delete,
    /// Without warning, and with this reason.
    Kill(&'static str),
    /// Kubernetes gives the pod up, and its process runs on.
    LoseNode,
}

pub struct PoolPods {
    /// By UID.
    processes: BTreeMap<String, Process>,
    rng: Rng,
    faults_end: Time,
    loses_pods: bool,
    commits_claims: bool,
}

struct Process {
    id: PodId,
    pod: pod::PodRef,
    window: Window,
    running: BTreeMap<Sequence, Running>,
    awaited_turn: Option<u64>,
    alarm: Option<Time>,
    cut_off_until: Time,
    is_terminated: bool,
    is_lost: bool,
}

struct Running {
    id: PodId,
    node_name: String,
    result: ItemResult,
    linger: Duration,
}

impl PoolPods {
    pub fn new(options: &Options, faults_end: Time) -> Self {
        let commits_claims = options.sabotage != Some(Sabotage::ClaimCommit);
        let rng = Rng::of(&format!("pools of {}", options.seed));
        Self {
            processes: BTreeMap::new(),
            rng,
            faults_end,
            loses_pods: options.loses_pool_pods,
            commits_claims,
        }
    }

    pub fn handle_pod_write(&mut self, world: &mut World, PodWrite { pod, is_gone, .. }: &PodWrite) {
        let PodView { uid, .. } = &pod.view;
        let has_ended =
            *is_gone || pod.view.has_ended() || pod.view.containers.first().is_some_and(kubelet::has_exited);
        match self.processes.get_mut(uid) {
            Some(process) if process.is_lost => {}
            Some(_) if has_ended => {
                self.processes.remove(uid);
                world.checker.saw_items_cut_off(uid);
            }
            Some(process)
                if pod.view.deletion.is_some() || pod.view.deadline_seconds == Some(PodView::EXPIRED) =>
            {
                process.is_terminated = true;
                process.window.stop(world.clock.read().instant);
                world.after(Duration::ZERO, Event::InPoolPod(uid.clone(), ToPoolPod::Alarm));
            }
            None if pod.view.start_time.is_some() && !has_ended && pod.script.serves => {
                self.start(world, pod)
            }
            _ => {}
        }
    }

    fn start(&mut self, world: &mut World, Pod { view, manifest, .. }: &Pod) {
        let Some(Task { pool: Some(pool), message_limit, .. }) = Task::of_pod(manifest) else { return };
        let runner = Runner { pod: pool.pod, host: view.node_name.clone().unwrap_or_default() };
        // A small message often has no room for a result.
        let message_limit = self.rng.pick(&[message_limit, message_limit, 400]);
        let process = Process {
            id: view.id.clone().expect("a pool's pod is ours"),
            pod: pod::PodRef { name: view.name.clone(), uid: view.uid.clone() },
            window: Window::new(runner, 1, pool.concurrency, message_limit, world.clock.read().instant),
            running: BTreeMap::new(),
            awaited_turn: None,
            alarm: None,
            cut_off_until: world.now(),
            is_terminated: false,
            is_lost: false,
        };
        self.processes.insert(view.uid.clone(), process);
        world.after(Duration::ZERO, Event::InPoolPod(view.uid.clone(), ToPoolPod::Alarm));
        if world.now() < self.faults_end && self.rng.percent(50) {
            let cut_off = Strike::CutOff(self.rng.millis(LONGEST_FAULT_MS));
            let all = [
                cut_off,
                Strike::Delete,
                Strike::Kill("OOMKilled"),
                Strike::Kill("Evicted"),
                Strike::LoseNode,
            ];
            let strike = if self.loses_pods { self.rng.pick(&all) } else { cut_off };
            let most = self.rng.pick(&[30, 2000, 8000]);
            world.after(self.rng.millis(most), Event::InPoolPod(view.uid.clone(), ToPoolPod::Strike(strike)));
        }
    }

    pub fn handle(&mut self, world: &mut World, uid: &str, event: ToPoolPod) {
        let Some(process) = self.processes.get_mut(uid) else { return };
        let now = world.clock.read().instant;
        match event {
            ToPoolPod::Alarm => {}
            ToPoolPod::Reply(turn, reply) if process.awaited_turn == Some(turn) => {
                process.awaited_turn = None;
                process.window.handle_reply(reply, now);
            }
            ToPoolPod::Reply(..) => {}
            ToPoolPod::ItemExits(sequence) => process.end_item(world, sequence),
            ToPoolPod::Deadline(sequence) => process.cut(world, sequence, Cut::Deadline),
            ToPoolPod::Strike(strike) => return process.suffer(world, strike),
        }
        if !process.advance(world, self.commits_claims) {
            self.processes.remove(uid);
        }
    }
}

impl Process {
    fn after(&self, world: &mut World, delay: Duration, event: ToPoolPod) {
        world.after(delay, Event::InPoolPod(self.pod.uid.clone(), event));
    }

    /// False once it has exited.
    fn advance(&mut self, world: &mut World, commits_claims: bool) -> bool {
        let now = world.clock.read();
        while let Some((sequence, cut)) = self.window.poll_cut() {
            self.cut(world, sequence, cut);
        }
        while let Some((sequence, json)) = self.window.poll_start(now.instant, now.time) {
            self.start_item(world, sequence, serde_json::from_str(json.get()).expect("an item can be read"));
        }
        let parting = Some(self.window.parting().into());
        let report = Report { parting, interrupted: self.is_terminated, ..Report::default() };
        world.cluster.leave_message(&self.pod, report.to_message());
        if self.window.is_done(now.instant) {
            world.cluster.end_main(&self.pod, if self.is_terminated { 143 } else { 0 }, now.time);
            return false;
        }
        if let Some(request) = self.window.poll_request(now.instant) {
            self.awaited_turn = Some(request.turn);
            self.send(world, request, commits_claims);
        }
        let delay = self.window.next_wake(now.instant) - now.instant + Duration::from_millis(1);
        if self.alarm.is_none_or(|alarm| alarm <= now.time || now.time + delay < alarm) {
            self.alarm = Some(now.time + delay);
            self.after(world, delay, ToPoolPod::Alarm);
        }
        true
    }

    fn start_item(&mut self, world: &mut World, sequence: Sequence, item: Item) {
        let Item { node_id, task, deadline_seconds, .. } = item;
        let (name, id) = world.database.queues.attempt(self.id.run, &node_id).clone();
        let has_node = world.database.node(id.run, &id.path).is_some();
        assert!(has_node || self.is_lost, "P2: an item runs only while it has a node");
        let text = task.processes[exec::MAIN_CONTAINER].env.iter().find(|(name, _)| name == "DO");
        let script = Script::parse(text.map_or("", |(_, text)| text), &name, &id);
        world.checker.saw_claim(&self.id, &id);
        world.checker.saw_item_start(&id, &self.pod.uid, &script, self.is_lost);

        if !script.serves {
            self.after(world, script.duration + Duration::from_millis(1), ToPoolPod::ItemExits(sequence));
        }
        if let Some(seconds) = deadline_seconds {
            self.after(world, Duration::from_secs(seconds), ToPoolPod::Deadline(sequence));
        }
        let (code, span) = (Some(script.exit_code as u8), Some((world.now(), world.now())));
        let report = exec::simulated_report(task, &script.outputs);
        let result = ItemResult { code, report, span, ..ItemResult::default() };
        self.running
            .insert(sequence, Running { id, node_name: script.node_name, result, linger: script.linger });
    }

    fn cut(&mut self, world: &mut World, sequence: Sequence, cut: Cut) {
        let Some(item) = self.running.get_mut(&sequence).filter(|item| item.result.cut.is_none()) else {
            return;
        };
        item.result =
            ItemResult { code: Some(143), cut: Some(cut), span: item.result.span, ..ItemResult::default() };
        let linger = item.linger;
        self.after(world, linger, ToPoolPod::ItemExits(sequence));
    }

    fn end_item(&mut self, world: &mut World, sequence: Sequence) {
        let Some(Running { id, node_name, mut result, .. }) = self.running.remove(&sequence) else { return };
        result.span = result.span.map(|(start, _)| (start, world.now()));
        world.checker.saw_item_end(&id, &self.pod.uid, &node_name, result.code == Some(0));
        self.window.handle_ended(sequence, result, world.clock.read().instant);
    }

    fn send(&self, world: &mut World, request: Request, commits_claims: bool) {
        let turn = request.turn;
        let serve = |world: &mut World, delay: Duration, is_answered: bool| {
            let (id, uid, request) = (self.id.clone(), self.pod.uid.clone(), request.clone());
            let arrive = move |world: &mut World| {
                let fate = world.fate_of_write();
                let reply = world.database.exchange(&id, request, fate.lands);
                // Without that safeguard, a replica answers before it knows that its claims are stored.
                let reply = (fate.is_known || !commits_claims).then_some(reply);
                if is_answered {
                    let back = world.latency();
                    world.after(back, Event::InPoolPod(uid, ToPoolPod::Reply(turn, reply)));
                }
            };
            world.after(delay, Event::AtServer(Box::new(arrive)));
        };
        let (now, there) = (world.now(), world.latency());
        let fate =
            if now < self.cut_off_until { RequestFate::Lost } else { world.network.fate_of_request(now) };
        match fate {
            RequestFate::Served => return serve(world, there, true),
            // A proxy sends it twice.
            RequestFate::OverQuota => {
                let again = world.latency();
                return [there, again].into_iter().for_each(|delay| serve(world, delay, true));
            }
            RequestFate::ReplyLost => serve(world, there, false),
            RequestFate::ServedLate(delay) => serve(world, delay, false),
            RequestFate::Throttled | RequestFate::Lost => {}
        }
        self.after(world, Duration::from_secs(2), ToPoolPod::Reply(turn, None));
    }

    fn suffer(&mut self, world: &mut World, strike: Strike) {
        let now = world.now();
        match strike {
            Strike::CutOff(length) => self.cut_off_until = now + length,
            Strike::Delete => world.cluster.delete_pods(now, |pod| pod.view.uid == self.pod.uid),
            Strike::Kill(reason) => world.cluster.kill(&self.pod, reason, true, now),
            Strike::LoseNode => {
                (self.is_lost, self.cut_off_until) = (true, now + Duration::from_secs(20));
                world.checker.saw_items_cut_off(&self.pod.uid);
                world.cluster.kill(&self.pod, "NodeLost", false, now);
            }
        }
    }
}
