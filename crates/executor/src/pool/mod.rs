//! A pool's pod: claims items, and runs each as a process. `tiphys_pool::Window` decides what and when.

mod item;
mod output;
mod parting;
mod paths;
mod processes;
mod source;

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use nix::sys::signal::Signal;
use tiphys_model::Time;
use tiphys_model::exec::{self, PoolTask, Report};
use tiphys_model::pool::Runner;
use tiphys_pool::{Reply, Window};

use self::item::{Lane, Shared, Stop};
use self::parting::PartingFile;
use self::source::Source;
use crate::pod::{self, Exit, Pod};
use crate::signals::{self, Signals};

const REAP_INTERVAL: Duration = Duration::from_secs(1);

/// `given` comes before the words of each item.
pub async fn serve(pod: &Pod, task: &PoolTask, given: Vec<OsString>, signals: &mut Signals) -> Result<Exit> {
    let api = pod.api.as_ref().with_context(|| format!("this is a pool's pod, {}", pod::NO_API))?;
    let source = Source::new(api)?;
    let runner = Runner { pod: task.pod.clone(), host: env::var(exec::HOST_VAR).unwrap_or_default() };
    let mut window =
        Window::new(runner, rand::random(), task.concurrency, pod.task.message_limit, Instant::now());
    let parting = PartingFile::open()?;
    parting.write(window.parting())?;

    let shared = Shared::new(pod, task, given, &parting)?;
    let mut lanes = Lane::all(pod, task.concurrency)?;
    let (mut items, mut stops) = (FuturesUnordered::new(), HashMap::new());
    let mut asking = FuturesUnordered::new();
    let mut reaping = tokio::time::interval(REAP_INTERVAL);
    let (mut refusal, mut has_news) = (None, false);
    loop {
        let now = Instant::now();
        while let Some((sequence, cut)) = window.poll_cut() {
            stops.get(&sequence).into_iter().for_each(|stop: &Rc<Stop>| stop.ask(cut));
        }
        while let Some((sequence, json)) = window.poll_start(now, Time::now()) {
            let (lane, stop) =
                (lanes.pop().expect("there is a lane for each place"), Rc::new(Stop::default()));
            stops.insert(sequence, stop.clone());
            let shared = &shared;
            items.push(async move { (sequence, item::run(shared, &lane, &json, &stop).await, lane) });
            has_news = true;
        }
        // Those items have not been polled, so none runs before it is named here.
        if std::mem::take(&mut has_news) {
            parting.write(window.parting())?;
        }
        if window.is_done(now) {
            break;
        }
        asking.extend(window.poll_request(now).map(|request| source.ask(request)));

        tokio::select! {
            Some((sequence, ended, lane)) = items.next() => {
                window.handle_ended(sequence, ended.result, Instant::now());
                if let Some(trace) = ended.trace {
                    eprintln!("tiphys: this pod takes no more items: {}", pod::describe(&trace));
                    window.leave(Instant::now());
                }
                stops.remove(&sequence);
                lanes.push(lane);
                has_news = true;
            }
            Some(answer) = asking.next() => {
                let reply = answer.unwrap_or_else(|error| {
                    refusal = Some(error);
                    Some(Reply::Over)
                });
                window.handle_reply(reply, Instant::now());
            }
            signal = signals.next() => match signals.stopping {
                true => window.stop(Instant::now()),
                false => shared.processes.signal_all(signal),
            },
            _ = reaping.tick() => drop(shared.processes.reap_orphans()),
            () = tokio::time::sleep_until(window.next_wake(now).into()) => {}
        }
    }

    let report =
        Report { parting: Some(window.parting().into()), interrupted: signals.stopping, ..Report::default() };
    let code = if signals.stopping { signals::exit_code(Signal::SIGTERM) } else { 0 };
    let mut exit = Exit { code, report: Some(report) };
    if let Some(error) = refusal {
        exit.add_error(&error);
    }
    Ok(exit)
}
