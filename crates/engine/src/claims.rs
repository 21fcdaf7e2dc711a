//! What a run asks of the cluster besides pods: its volume claims and its disruption budget.

use serde_json::{Value, json};
use tiphys_lang::tags::{self, Unresolved};
use tiphys_model::{Phase, Run};

use crate::Program;

pub struct Claim {
    /// What templates call it in `volumeMounts`.
    pub volume: String,
    /// Of the PersistentVolumeClaim.
    pub name: String,
    pub template: Value,
}

/// A field of the spec, with the workflow's variables substituted.
fn rendered(program: &Program, field: &str) -> Result<Value, String> {
    let mut value = program.plan.spec[field].clone();
    if !value.is_null() {
        tags::render_json(&mut value, &program.global_scope(), Unresolved::Keep)
            .map_err(|error| format!("spec.{field}: {error}"))?;
    }
    Ok(value)
}

pub fn of(program: &Program) -> Result<Vec<Claim>, String> {
    let Value::Array(templates) = rendered(program, "volumeClaimTemplates")? else { return Ok(Vec::new()) };
    let claim = |template: Value| {
        let volume = template["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        Claim { name: format!("{}-{volume}", program.name()), volume, template }
    };
    Ok(templates.into_iter().map(claim).collect())
}

pub fn disruption_budget(program: &Program) -> Result<Option<Value>, String> {
    Ok(Some(rendered(program, "podDisruptionBudget")?).filter(Value::is_object))
}

/// Whether `volumeClaimGC` deletes the claims of a run in this phase. A failed run keeps them for a retry.
pub fn are_collected(program: &Program, phase: Phase) -> bool {
    phase == Phase::Succeeded || program.plan.collects_claims_on_failure && phase.is_terminal()
}

/// Argo's `status.persistentVolumeClaims`, or null.
pub(crate) fn status(program: &Program, run: &Run) -> Value {
    let exist = run.root.is_some() && !are_collected(program, run.phase);
    let volume =
        |claim: Claim| json!({"name": claim.volume, "persistentVolumeClaim": {"claimName": claim.name}});
    match of(program) {
        Ok(claims) if exist && !claims.is_empty() => claims.into_iter().map(volume).collect(),
        _ => Value::Null,
    }
}
