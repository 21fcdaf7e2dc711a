//! Makes a manifest smaller while it still shows a difference.
//!
//! Asking Argo is slow, so cuts are first tried on Tiphys alone: one is plausible if Tiphys still gives
//! its side of the difference. Argo is then asked about a few of the stages on the way.

use anyhow::Result;
use serde_json::Value;

/// How many stages are confirmed at once.
const SAMPLES: usize = 6;
/// How many plausible cuts may turn out to lose the difference before the search ends.
const MISTAKES: usize = 6;

pub trait Judge {
    fn is_plausible(&mut self, manifest: &Value) -> Result<bool>;
    /// Whether each shows the difference.
    fn confirm(&mut self, manifests: &[&Value]) -> Result<Vec<bool>>;
}

/// What a cut took away, which names it wherever that has moved since.
type Loss = String;

pub fn shrink(mut manifest: Value, judge: &mut impl Judge) -> Result<Value> {
    let mut needed = Vec::new();
    while needed.len() < MISTAKES {
        let mut stages = cut_while_plausible(&manifest, &needed, judge)?;
        // The first `good` stages show the difference, and stage `bad` is the first that is known not to.
        let (mut good, mut bad) = (0, stages.len());
        let mut asked: Vec<_> = stages.len().checked_sub(1).into_iter().collect();
        while !asked.is_empty() {
            let verdicts = judge.confirm(&asked.iter().map(|&at| &stages[at].1).collect::<Vec<_>>())?;
            let shown = asked.iter().zip(&verdicts).filter(|(_, shows)| **shows);
            good = shown.map(|(at, _)| at + 1).max().unwrap_or(good);
            bad = asked.iter().copied().find(|&at| at >= good).unwrap_or(bad);
            asked = (good..bad).step_by((bad - good).div_ceil(SAMPLES).max(1)).collect();
        }
        let mistake = stages.drain(good..).next();
        manifest = stages.pop().map_or(manifest, |(_, smaller)| smaller);
        match mistake {
            Some((loss, _)) => needed.push(loss),
            None => break,
        }
    }
    Ok(manifest)
}

fn cut_while_plausible(
    manifest: &Value,
    needed: &[Loss],
    judge: &mut impl Judge,
) -> Result<Vec<(Loss, Value)>> {
    let mut stages: Vec<(Loss, Value)> = Vec::new();
    loop {
        let (before, mut next) = (stages.len(), 0);
        loop {
            let current = stages.last().map_or(manifest, |(_, smaller)| smaller);
            let mut smaller = current.clone();
            let Some(loss) = cut(&mut smaller, "", &mut next.clone()) else { break };
            if !needed.contains(&loss) && judge.is_plausible(&smaller)? {
                stages.push((loss, smaller));
            } else {
                next += 1;
            }
        }
        if stages.len() == before {
            return Ok(stages);
        }
    }
}

/// Skips `skip` of the possible cuts and makes the next. The larger parts come before what is in them.
fn cut(value: &mut Value, field: &str, skip: &mut usize) -> Option<Loss> {
    let mut is_due = || skip.checked_sub(1).inspect(|fewer| *skip = *fewer).is_none();
    match value {
        Value::Array(items) => match (0..items.len()).rev().find(|_| items.len() > 1 && is_due()) {
            Some(index) => Some(format!("{field} {}", items.remove(index))),
            None => items.iter_mut().find_map(|item| cut(item, field, skip)),
        },
        Value::Object(fields) => {
            let is_optional =
                |name: &&String| !["name", "image", "command", "template"].contains(&name.as_str());
            match fields.keys().filter(is_optional).find(|_| is_due()).cloned() {
                Some(name) => Some(format!("{name} {}", fields.remove(&name)?)),
                None => fields.iter_mut().find_map(|(name, inner)| cut(inner, name, skip)),
            }
        }
        Value::String(text) if text.contains("{{") => {
            let halves =
                text.split_once("}}|").map(|(left, right)| [format!("{left}}}}}"), right.to_owned()]);
            let simpler = ["1".to_owned(), "[1]".to_owned()].into_iter().chain(halves.into_iter().flatten());
            let simpler = simpler.into_iter().find(|_| is_due())?;
            let loss = format!("{field} {text} {simpler}");
            *text = simpler;
            Some(loss)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::oracle::generate;

    /// The difference needs two texts, and Tiphys' side of it only the first.
    struct Needs([&'static str; 2]);

    impl Judge for Needs {
        fn is_plausible(&mut self, manifest: &Value) -> Result<bool> {
            Ok(manifest.to_string().contains(self.0[0]))
        }

        fn confirm(&mut self, manifests: &[&Value]) -> Result<Vec<bool>> {
            Ok(manifests.iter().map(|it| self.0.iter().all(|text| it.to_string().contains(text))).collect())
        }
    }

    #[test]
    fn all_goes_but_what_the_difference_needs_even_if_only_argo_needs_it() {
        for seed in 0..5 {
            let mut spec = generate::objects(seed).0["spec"].take();
            spec["arguments"]["first"] = "ours".into();
            spec["second"] = json!(["x", "theirs", "y"]);
            let small = shrink(spec, &mut Needs(["ours", "theirs"])).unwrap();
            assert_eq!(small, json!({"arguments": {"first": "ours"}, "second": ["theirs"]}), "seed {seed}");
        }
    }
}
