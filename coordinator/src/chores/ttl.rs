//! `ttlStrategy`: deleting a finished Workflow when its time is up. Its run stays in the archive.

use std::time::Duration;

use serde_json::Value;
use tiphys_cluster::{Kind, found};
use tiphys_model::{Phase, Run, Source, Time, labels};

use super::object::as_read;
use super::owed::{POLL, Progress};
use crate::cron;
use crate::term::Term;
use crate::trouble::Result;

/// As in Argo, Error is not a failure here.
pub(super) fn expiry(strategy: &Value, run: &Run) -> Option<Time> {
    let particular = match run.phase {
        Phase::Succeeded => strategy["secondsAfterSuccess"].as_i64(),
        Phase::Failed => strategy["secondsAfterFailure"].as_i64(),
        _ => None,
    };
    let seconds = particular.or(strategy["secondsAfterCompletion"].as_i64())?;
    Some(run.finished_at? + Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

/// The strategy of a workflow that was refused, and has no plan to read it from.
pub(super) fn of_invalid(source: &Source) -> &Value {
    let own = &source.workflow["spec"]["ttlStrategy"];
    source
        .defaults
        .as_ref()
        .filter(|_| own.is_null())
        .map_or(own, |defaults| &defaults["spec"]["ttlStrategy"])
}

pub(super) async fn expire(term: &Term, run: &Run, source: &Source) -> Result<Progress> {
    let object = found(term.objects.get(Kind::Workflow, &run.namespace, &run.name).await)?;
    // Every kind of retry changes the object before the run, so what is read here, and then named in the
    // delete, is this generation's or is spared.
    let Some(object) = object.filter(|object| object["metadata"]["uid"] == run.uid) else {
        return Ok(Progress::Done);
    };
    if term.store.runs().get(run.id).await?.is_none_or(|latest| latest.generation != run.generation) {
        return Ok(Progress::Done);
    }
    if object["metadata"]["labels"][labels::COMPLETED] != "true" || cron::still_needs(term, &object).await? {
        return Ok(Progress::NotBefore(Time::now() + POLL));
    }
    let strategy = &object["spec"]["ttlStrategy"];
    if *strategy != source.workflow["spec"]["ttlStrategy"] {
        // Somebody wants to keep it.
        match expiry(strategy, run) {
            None => return Ok(Progress::Done),
            Some(later) if later > Time::now() => return Ok(Progress::NotBefore(later)),
            Some(_) => {}
        }
    }
    found(term.objects.delete(Kind::Workflow, &run.namespace, &run.name, &as_read(&object)).await)?;
    tracing::info!(namespace = run.namespace, workflow = run.name, "deleted, as its TTL has passed");
    Ok(Progress::Done)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn phase_picks_the_time_and_error_is_no_failure() {
        let all = json!({"secondsAfterSuccess": 1, "secondsAfterFailure": 2, "secondsAfterCompletion": 3});
        for (strategy, phase, expected) in [
            (&all, Phase::Succeeded, Some(101_000)),
            (&all, Phase::Failed, Some(102_000)),
            (&all, Phase::Error, Some(103_000)),
            (&json!({"secondsAfterFailure": 2}), Phase::Error, None),
            (&json!({"secondsAfterCompletion": -5}), Phase::Failed, Some(100_000)),
            (&json!({"secondsAfterCompletion": i64::MAX}), Phase::Failed, Some(i64::MAX)),
            (&json!("soon"), Phase::Succeeded, None),
        ] {
            let run = Run { phase, finished_at: Some(Time(100_000)), ..Run::default() };
            assert_eq!(expiry(strategy, &run), expected.map(Time), "{strategy} {phase}");
        }
    }
}
