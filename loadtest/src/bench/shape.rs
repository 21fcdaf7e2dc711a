//! The workflows that `loadtest` generates.

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    /// One loop.
    Flat,
    /// Three loops inside each other, as even as the size allows: 150,000 is 50 x 50 x 60.
    Nested,
    /// Each step waits for the one before it.
    Chain,
    /// A DAG of written-out tasks: one first, one last, and all others between them.
    Dag,
    /// As many workflows as pods.
    Many,
}

impl Shape {
    pub fn workflows(self, pods: usize) -> Vec<String> {
        match self {
            Self::Many => (0..pods).map(|index| format!("load-{index}")).collect(),
            _ => vec!["load".to_owned()],
        }
    }

    /// The numbers of pods of one workflow that wait for each other.
    pub fn stages(self, pods: usize) -> Vec<usize> {
        match self {
            Self::Flat | Self::Nested => vec![pods],
            Self::Dag if pods > 2 => vec![1, pods - 2, 1],
            Self::Dag | Self::Chain => vec![1; pods],
            Self::Many => vec![1],
        }
    }

    pub fn manifest(self, name: &str, pods: usize) -> Value {
        let mut templates = match self {
            Self::Flat => vec![fan_out("main", "work", pods)],
            Self::Nested => {
                let [outer, middle, inner] = three_factors(pods);
                vec![
                    fan_out("main", "middle", outer),
                    fan_out("middle", "inner", middle),
                    fan_out("inner", "work", inner),
                ]
            }
            Self::Chain | Self::Many => {
                let step = |index| json!([{"name": format!("step-{index}"), "template": "work"}]);
                vec![
                    json!({"name": "main", "steps": (0..self.stages(pods).len()).map(step).collect::<Value>()}),
                ]
            }
            Self::Dag => vec![json!({"name": "main", "dag": {"tasks": tasks(&self.stages(pods))}})],
        };
        templates.push(json!({"name": "work", "container": {"image": "busybox", "command": ["true"]}}));
        json!({
            "apiVersion": "argoproj.io/v1alpha1",
            "kind": "Workflow",
            "metadata": {"name": name},
            "spec": {"entrypoint": "main", "templates": templates},
        })
    }
}

fn fan_out(name: &str, callee: &str, count: usize) -> Value {
    let step = json!({"name": "item", "template": callee, "withSequence": {"count": count.to_string()}});
    json!({"name": name, "steps": [[step]]})
}

fn tasks(stages: &[usize]) -> Vec<Value> {
    let (mut tasks, mut before) = (Vec::new(), Vec::new());
    for &width in stages {
        let names: Vec<_> = (tasks.len()..tasks.len() + width).map(|index| format!("t{index}")).collect();
        tasks.extend(
            names.iter().map(|name| json!({"name": name, "template": "work", "dependencies": before})),
        );
        before = names;
    }
    tasks
}

fn three_factors(product: usize) -> [usize; 3] {
    let divisor = |of: usize, power: u32| {
        let candidates = (1..).take_while(|factor: &usize| factor.pow(power) <= of);
        candidates.filter(|&factor| of.is_multiple_of(factor)).last().unwrap_or(1)
    };
    let outer = divisor(product, 3);
    let middle = divisor(product / outer, 2);
    [outer, middle, product / outer / middle]
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    /// Counts by the manifest's own rules.
    fn pods_of(manifest: &Value, template: &Value) -> usize {
        let templates = manifest["spec"]["templates"].as_array().unwrap();
        let template = templates.iter().find(|it| it["name"] == *template).unwrap();
        let list = |value: &'_ Value| value.as_array().cloned().unwrap_or_default();
        let calls = list(&template["steps"])
            .iter()
            .flat_map(list)
            .chain(list(&template["dag"]["tasks"]))
            .collect::<Vec<_>>();
        let items =
            |call: &Value| call["withSequence"]["count"].as_str().map_or(1, |count| count.parse().unwrap());
        let nested: usize = calls.iter().map(|call| items(call) * pods_of(manifest, &call["template"])).sum();
        nested + usize::from(template["container"].is_object())
    }

    #[test]
    fn every_shape_has_exactly_the_pods_asked_for() {
        for &shape in Shape::value_variants() {
            for pods in [1, 2, 3, 97, 1000] {
                let workflows = shape.workflows(pods).len();
                assert_eq!(
                    workflows * pods_of(&shape.manifest("wf", pods), &json!("main")),
                    pods,
                    "{shape:?}"
                );
                assert_eq!(workflows * shape.stages(pods).iter().sum::<usize>(), pods, "{shape:?}");
            }
        }
        assert_eq!(three_factors(150_000), [50, 50, 60]);
    }
}
