//! What a pod does: its annotation `do` or its variable `DO` says so, in commands split by `;`.
//!
//! | Command | Effect |
//! |---|---|
//! | `sleep N`, `exit N`, `echo TEXT`, `set NAME VALUE` | as in a shell; `set` gives an output parameter |
//! | `flaky` | exits 1 until the run is retried |
//! | `chance N` | exits 1 for N in 100 of all node names, until the run is retried |
//! | `doom N` | the same, however often it is retried |
//! | `jitter N` | sleeps up to N seconds longer, by its node's name |
//! | `code N` | tells the checker which edit of the templates this is |
//! | `serve` | runs, ready, until it is killed, unless it is to exit with a code other than 0 |
//! | `unready` | is never ready if it is to exit with such a code |
//! | `linger N` | takes N seconds to die |
//! | `pend`, `deny`, `evict`, `vanish` | is never scheduled; is refused; is evicted as it ends; loses its node |
//! | `unreported` | shows as Pending while it runs |
//! | `reject N` | is turned away by its node the first N times |
//! | `wipe` | runs, and is then turned away by a restarted kubelet, which leaves no sign of that run |
//! | `proxy` | has a container injected, which runs until it is killed and then exits 1 |
//! | `unstartable NAME` | the runtime cannot start that container |
//! | `holds KEY=N` | tells the checker that at most N such pods may be live at once |
//!
//! Each member of a containerSet sleeps once those before it have succeeded. The exit code is the first's.
//!
//! A loop's reader gives each line of a `raw` artifact as an item. A first line `# COMMANDS` scripts it.

use std::time::Duration;

use serde_json::{Value, json};
use tiphys_model::exec::{self, Task};
use tiphys_model::json::list;
use tiphys_model::pod::PodId;
use tiphys_model::{Page, Parameter, Reading, Values, labels};

use crate::rng::Rng;

#[derive(Clone, Debug, Default)]
pub struct Script {
    pub node_name: String,
    /// The step's own containers, each with those that it waits for.
    pub containers: Vec<(String, Vec<String>)>,
    pub holds: Vec<(String, usize)>,
    pub code: u32,
    pub denied: bool,
    pub has_proxy: bool,
    pub duration: Duration,
    pub linger: Duration,
    pub exit_code: i32,
    pub outputs: Values,
    pub serves: bool,
    pub unready: bool,
    pub pends: bool,
    /// It shows as Pending until it has ended.
    pub is_unreported: bool,
    pub evicted: bool,
    pub vanishes: bool,
    pub rejected: bool,
    pub wiped: bool,
    pub unstartable: Option<String>,
}

impl Script {
    pub fn of(manifest: &Value, pod_id: &PodId) -> Self {
        let annotation = |name: &str| manifest["metadata"]["annotations"][name].as_str().unwrap_or_default();
        let variable = list(&manifest["spec"]["containers"][0]["env"]).iter().find(|it| it["name"] == "DO");
        let node_name = annotation(labels::NODE_NAME);
        let script = match variable.and_then(|variable| variable["value"].as_str()) {
            // There the variable is for the items.
            _ if pod_id.path.is_in_pool() => {
                Self::parse(&format!("serve; {}", annotation("do")), node_name, pod_id)
            }
            _ if pod_id.path.parent().is_some_and(|call| call.is_reader()) => {
                Self::of_reader(manifest, node_name, pod_id)
            }
            text => Self::parse(text.unwrap_or(annotation("do")), node_name, pod_id),
        };
        Self { containers: own_containers(manifest), ..script }
    }

    fn of_reader(manifest: &Value, node_name: &str, pod_id: &PodId) -> Self {
        let task = Task::of_pod(manifest).expect("its list is short");
        let mut lines =
            task.inputs[0].artifact.fields["raw"]["data"].as_str().unwrap_or_default().lines().peekable();
        let commands = lines.next_if(|line| line.starts_with('#')).map_or("", |line| &line[1..]);
        let mut script = Self::parse(commands, node_name, pod_id);
        let pages = lines.zip(1..).map(|(line, end)| Page { end, lines: format!("{line}\n").into() });
        script.outputs.result = Some(json!(Reading::Pages(pages.collect())).to_string().into());
        script
    }

    pub fn parse(text: &str, node_name: &str, pod_id: &PodId) -> Self {
        let mut script = Self { node_name: node_name.into(), ..Self::default() };
        for command in text.split(';').map(str::trim).filter(|command| !command.is_empty()) {
            let (verb, rest) = command.split_once(' ').unwrap_or((command, ""));
            let number = || rest.parse::<u32>().unwrap_or_else(|_| panic!("'{command}' needs a number"));
            let first_try = pod_id.generation == 0;
            match verb {
                "sleep" => script.duration = Duration::from_secs(number().into()),
                "exit" => script.exit_code = number() as i32,
                "echo" => script.outputs.result = Some(rest.into()),
                "set" => {
                    script.outputs.parameters.extend(rest.split_once(' ').map(|(n, v)| Parameter::new(n, v)))
                }
                "flaky" => script.exit_code = first_try.into(),
                "chance" => {
                    script.exit_code =
                        (first_try && Rng::of(&script.node_name).percent(number() as usize)).into()
                }
                "doom" => script.exit_code = Rng::of(&script.node_name).percent(number() as usize).into(),
                "jitter" => {
                    script.duration += Rng::of(&format!("{node_name} waits")).millis(number() as usize * 1000)
                }
                "code" => script.code = number(),
                "serve" => script.serves = true,
                "unready" => script.unready = true,
                "linger" => script.linger = Duration::from_secs(number().into()),
                "pend" => script.pends = true,
                "unreported" => script.is_unreported = true,
                "deny" => script.denied = true,
                "evict" => script.evicted = true,
                "vanish" => script.vanishes = true,
                "reject" => script.rejected = pod_id.incarnation < number(),
                "wipe" => script.wiped = true,
                "proxy" => script.has_proxy = true,
                "unstartable" => script.unstartable = Some(rest.into()),
                "holds" => script
                    .holds
                    .extend(rest.rsplit_once('=').and_then(|(k, n)| Some((k.into(), n.parse().ok()?)))),
                _ => panic!("a pod cannot '{command}'"),
            }
        }
        script.serves &= script.exit_code == 0;
        script.unready &= script.exit_code != 0;
        script
    }
}

fn own_containers(manifest: &Value) -> Vec<(String, Vec<String>)> {
    let all = list(&manifest["spec"]["containers"]);
    // Reading the task is dear, and most pods have one container.
    let mut processes =
        if all.len() > 1 { Task::of_pod(manifest) } else { None }.unwrap_or_default().processes;
    let names = all.iter().filter_map(|container| container["name"].as_str());
    let own = names.filter_map(|name| match processes.remove(name) {
        Some(process) => Some((name.into(), process.after)),
        None => (all.len() == 1 || name == exec::MAIN_CONTAINER).then(|| (name.into(), Vec::new())),
    });
    own.collect()
}
