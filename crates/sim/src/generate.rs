//! Random workflows whose outcome does not depend on timing: nested steps and DAGs with loops,
//! conditions, retries, limits, locks, exit handlers and outputs.

use serde_json::{Value, json};
use tiphys_model::Summary;

use crate::rng::Rng;

/// The size of the semaphore that generated workflows share.
pub const SEMAPHORE: (&str, u32) = ("default/ConfigMap/sizes/shared", 2);

/// Enough for nested loops to pass a shard size of 7, and few enough for a seed to take milliseconds.
const MAX_WIDTH: usize = 10;

/// Items that parsing and writing again would change, or that look like tags or like parts of a name.
const AWKWARD: [&str; 22] = [
    "-7",
    "3.10",
    "1.0",
    "1e3",
    "1e21",
    "0.9762551055929201",
    "9007199254740993",
    "123456789012345678901234567890",
    "true",
    "null",
    r#""""#,
    r#""3.10""#,
    r#""<a> & b""#,
    r#""say \"hi\" \\""#,
    r#""é\u00e9 😀 日本""#,
    r#""one\ntwo (x)""#,
    r#""{\"k\": 1}""#,
    r#""a}}b {x}""#,
    r#""{{ .Values.x }}""#,
    r#"[2, 1.50, "<"]"#,
    r#"{"z": 1.10, "a": "x&\"y\""}"#,
    r#"{"job": {"z": 12345678901234567890, "a": [0.1, {"é": null}]} }"#,
];

/// Every template takes an input `x`, and gives an output `y`. The input `v` is the nearest item around
/// it, which a pod gives back as its result and as its output `v`.
struct Generator<'a> {
    rng: &'a mut Rng,
    templates: Vec<Value>,
    /// Of 100 pods.
    failures: usize,
    /// The product of the widths of the loops around the template that is being made.
    width: usize,
}

pub fn spec(rng: &mut Rng) -> String {
    let failures = rng.pick(&[0, 5, 25]);
    let mut generator = Generator { rng, templates: Vec::new(), failures, width: 1 };
    let mut entrypoint = generator.composite(2);
    if generator.rng.percent(4) {
        entrypoint = generator.after_many_steps(&entrypoint);
    }
    let on_exit = generator.rng.percent(30).then(|| generator.template(1));
    let Generator { rng, templates, .. } = generator;
    let spec = json!({
        "entrypoint": entrypoint,
        "onExit": on_exit,
        "arguments": {"parameters": [{"name": "x", "value": "top"}]},
        "parallelism": rng.percent(30).then(|| 1 + rng.below(4)),
        "podGC": rng.percent(30).then(|| json!({"strategy": "OnPodCompletion", "deleteDelayDuration": "0s"})),
        "synchronization": rng.percent(15).then(|| json!({"mutexes": [{"name": "whole"}]})),
        "templates": templates,
    });
    spec.to_string()
}

impl Generator<'_> {
    fn add(&mut self, mut template: Value) -> String {
        let name = format!("t{}", self.templates.len());
        template["name"] = json!(name);
        template["inputs"] = json!({"parameters": [{"name": "x"}, {"name": "limit", "default": "none"}, {"name": "v", "default": "0.50"}]});
        if self.rng.percent(15) {
            let backoff = self.rng.percent(50).then(|| json!({"duration": "2s"}));
            template["retryStrategy"] = json!({"limit": 1, "backoff": backoff});
        }
        self.templates.push(template);
        name
    }

    /// Puts the template's steps among those whose counts a shard's head leaves out.
    fn after_many_steps(&mut self, template: &str) -> String {
        let (pod, arguments) = (self.pod(), json!({"parameters": [{"name": "x", "value": "top"}]}));
        let skipped = (0..Summary::FIRST_STEP_APART.0).map(|index| {
            json!({"name": format!("s{index}"), "template": pod, "arguments": arguments, "when": "false"})
        });
        let last = json!({"name": "last", "template": template, "arguments": arguments});
        self.add(json!({"steps": [skipped.collect::<Vec<_>>(), [last]]}))
    }

    fn template(&mut self, depth: usize) -> String {
        if depth > 0 && self.rng.percent(45) { self.composite(depth - 1) } else { self.pod() }
    }

    fn pod(&mut self) -> String {
        let (lock, holds) = match self.rng.below(10) {
            0 => (json!({"mutexes": [{"name": "m"}]}), "mutex=1".into()),
            1 => {
                let semaphore = json!({"configMapKeyRef": {"name": "sizes", "key": "shared"}});
                (json!({"semaphores": [semaphore]}), format!("semaphore={}", SEMAPHORE.1))
            }
            _ => (Value::Null, String::new()),
        };
        let (sleep, chance) = (self.rng.pick(&[0, 0, 1, 5]), self.failures);
        let script = format!(
            "sleep {sleep}; chance {chance}; holds {holds}; holds {{{{inputs.parameters.limit}}}}; set y {{{{node.name}}}}; \
             set v {{{{inputs.parameters.v}}}}; echo {{{{inputs.parameters.v}}}}"
        );
        self.add(json!({
            "metadata": {"annotations": {"do": script}},
            "synchronization": lock,
            "container": {"image": "none", "command": ["true"]},
            "outputs": {"parameters": [
                {"name": "y", "valueFrom": {"path": "/y", "default": "none"}},
                {"name": "v", "valueFrom": {"path": "/v"}},
            ]},
        }))
    }

    fn composite(&mut self, depth: usize) -> String {
        let parallelism = self.rng.percent(35).then(|| 1 + self.rng.below(3));
        let is_dag = self.rng.percent(50);
        let kind = if is_dag { "tasks" } else { "steps" };
        let (mut groups, mut tasks) = (Vec::<Vec<Value>>::new(), Vec::new());
        for index in 0..1 + self.rng.below(3) {
            if !is_dag && (groups.is_empty() || self.rng.percent(60)) {
                groups.push(Vec::new());
            }
            let visible = if is_dag { index } else { index - groups.last().map_or(0, Vec::len) };
            let before =
                (visible > 0 && self.rng.percent(70)).then(|| format!("s{}", self.rng.below(visible)));
            let mut site =
                self.site(index, depth, parallelism, before.as_ref().map(|name| format!("{kind}.{name}")));
            match groups.last_mut() {
                Some(group) => {
                    site["continueOn"] = json!(self.rng.percent(25).then(|| json!({"failed": true})));
                    group.push(site);
                }
                None => {
                    let form = self.rng.pick(&["@", "@", "@.Succeeded || @.Failed", "@.Failed"]);
                    site["depends"] = json!(before.map(|name| form.replace('@', &name)));
                    tasks.push(site);
                }
            }
        }
        let from = json!({"parameter": format!("{{{{{kind}.s0.outputs.parameters.y}}}}"), "default": "none"});
        let mut template = json!({
            "parallelism": parallelism,
            // With more than one at a time, timing decides what has started when it trips.
            "failFast": (parallelism == Some(1) && !is_dag).then(|| self.rng.percent(50)),
            "outputs": {"parameters": [{"name": "y", "valueFrom": from}]},
        });
        template[if is_dag { "dag" } else { "steps" }] =
            if is_dag { json!({"tasks": tasks}) } else { json!(groups) };
        self.add(template)
    }

    fn awkward(&mut self, count: usize) -> Vec<&'static str> {
        (0..count).map(|_| self.rng.pick(&AWKWARD)).collect()
    }

    fn site(
        &mut self,
        index: usize,
        depth: usize,
        parallelism: Option<usize>,
        before: Option<String>,
    ) -> Value {
        let width = self.rng.pick(&[0, 1, 2, 3, 3, 5, 9]).min(MAX_WIDTH / self.width);
        let looped = match self.rng.below(6) {
            0 => {
                let item = |text| json!({"n": serde_json::from_str::<Value>(text).expect("it is JSON")});
                Some(("withItems", self.awkward(width.max(1)).into_iter().map(item).collect()))
            }
            1 => Some(("withSequence", json!({"count": width.to_string()}))),
            2 => Some(("withParam", json!(format!("[{}]", self.awkward(width).join(", "))))),
            _ => None,
        };
        let outside = self.width;
        self.width *= if looped.is_some() { width.max(1) } else { 1 };
        let mut site = json!({"name": format!("s{index}"), "template": self.template(depth)});
        self.width = outside;
        let x = match (before, &looped) {
            (Some(before), _) => ["parameters['y']", "parameters['v']", "result"]
                .map(|output| format!("{{{{={before}.outputs.{output} ?? 'absent'}}}}"))
                .join(" "),
            (None, Some(_)) => "{{inputs.parameters.x}}/{{item}}".into(),
            (None, None) => "{{inputs.parameters.x}}".into(),
        };
        let limit = parallelism.map_or("none".into(), |size| format!("{{{{node.name}}}}={size}"));
        let v = match &looped {
            Some(("withItems", _)) => "{{item.n}}",
            Some(_) => "{{item}}",
            None => "{{inputs.parameters.v}}",
        };
        let arguments = [("x", &*x), ("limit", &limit), ("v", v)];
        site["arguments"] =
            json!({"parameters": arguments.map(|(name, value)| json!({"name": name, "value": value}))});
        if self.rng.percent(15) {
            let by_item = looped.as_ref().is_some_and(|(kind, _)| *kind != "withItems");
            site["when"] = json!(if by_item {
                "{{=string(item) != '1' && len(string(item)) < 20}}"
            } else {
                self.rng.pick(&["1 == 1", "1 == 2"])
            });
        }
        if let Some((kind, items)) = looped {
            site[kind] = items;
        }
        if self.rng.percent(10) {
            let arguments = json!({"parameters": [{"name": "x", "value": "{{inputs.parameters.x}}"}]});
            site["hooks"] = json!({"exit": {"template": self.pod(), "arguments": arguments}});
        }
        site
    }
}
