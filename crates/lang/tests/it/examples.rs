//! Argo's own examples, and the reported cases, which are kept beside the checkout.

use std::path::{Path, PathBuf};

use tiphys_lang::yaml::{self, Document};
use tiphys_model::{ObjectKind, ObjectRef};

fn documents() -> Option<Vec<Document>> {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    if !shared.join("argo/examples").is_dir() {
        assert!(std::env::var_os("CI").is_none(), "Argo's examples are not in {}", shared.display());
        eprintln!("skipped: Argo's examples are not in {}", shared.display());
        return None;
    }
    let mut pending: Vec<PathBuf> = vec![shared.join("argo/examples"), shared.join("cases")];
    let mut documents = Vec::new();
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "yaml") {
            let name = path.file_name().unwrap().to_string_lossy();
            documents.extend(yaml::parse(&name, &std::fs::read(&path).unwrap()).unwrap());
        }
    }
    documents.sort_by(|one, other| one.file.cmp(&other.file));
    Some(documents)
}

fn is_refusal(message: &str) -> bool {
    message.contains("Tiphys does not support")
}

#[test]
fn every_example_lints_clean_or_is_refused_by_name() {
    let Some(documents) = documents() else { return };
    let kinds = [ObjectKind::WorkflowTemplate, ObjectKind::ClusterWorkflowTemplate, ObjectKind::ConfigMap];
    let identify = |Document { value, .. }: &Document| {
        let kind = kinds.into_iter().find(|kind| value["kind"] == format!("{kind:?}"))?;
        Some((ObjectRef { kind, name: value["metadata"]["name"].as_str()?.to_owned() }, Some(value.clone())))
    };
    let library: Vec<_> = documents.iter().filter_map(identify).collect();
    let (mut clean, mut wrong) = (0, Vec::new());
    for document in documents.iter().filter(|document| tiphys_lang::is_lintable(&document.value)) {
        let found = tiphys_lang::lint(&document.value, &library);
        clean += usize::from(found.is_empty());
        let unexpected = found.iter().filter(|one| {
            one.is_error() && !is_refusal(&one.message) && document.file != "unknown-field.yaml"
        });
        wrong.extend(unexpected.map(|one| format!("{}: {one}", document.file)));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(clean > 200, "only {clean} are clean");
}

#[test]
fn every_example_workflow_compiles_or_is_refused_by_name() {
    let Some(documents) = documents() else { return };
    let objects: Vec<_> = documents.iter().map(|document| document.value.clone()).collect();
    let (mut compiled, mut wrong) = (0, Vec::new());
    for document in documents.iter().filter(|document| document.value["kind"] == "Workflow") {
        let errors = crate::errors(&crate::look_up(document.value.clone(), &objects));
        compiled += usize::from(errors.is_empty());
        wrong.extend(
            errors.iter().filter(|one| !is_refusal(one)).map(|one| format!("{}: {one}", document.file)),
        );
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(compiled > 170, "only {compiled} compile");
}
