//! Argo's own database: the archive that its server shows, and the sizes that it edits.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use tiphys_loadtest::kubelet::Script;
use tiphys_loadtest::stack::Stack;
use tiphys_model::labels::ARCHIVING_STATUS;

use super::{builder, configure, wait_for_log};
use crate::rig::{fan_out, wait_for_running_pods, workflow};

/// The columns that Argo's controller leaves. Argo's own suite runs against the real ones.
const ARCHIVE: &str = "
CREATE TABLE argo_archived_workflows (
  uid varchar(128) NOT NULL, name varchar(256) NOT NULL, phase varchar(25) NOT NULL, namespace varchar(256) NOT NULL,
  workflow jsonb NOT NULL, startedat timestamp NOT NULL, finishedat timestamp NOT NULL,
  clustername varchar(64) NOT NULL, instanceid varchar(64) NOT NULL, creationtimestamp timestamp,
  PRIMARY KEY (clustername, uid));
CREATE TABLE argo_archived_workflows_labels (
  clustername varchar(64) NOT NULL, uid varchar(128) NOT NULL, name varchar(317) NOT NULL, value varchar(63) NOT NULL,
  PRIMARY KEY (clustername, uid, name),
  FOREIGN KEY (clustername, uid) REFERENCES argo_archived_workflows ON DELETE CASCADE)";

struct Database<'a> {
    stack: &'a Stack,
    url: String,
    /// The ConfigMap's field `postgresql`.
    field: String,
}

impl<'a> Database<'a> {
    fn create(stack: &'a Stack) -> Result<Self> {
        let url = stack.postgres().create_database()?;
        let (name, port) = (url.rsplit('/').next().context("no name")?, stack.postgres().address().port());
        let secret =
            "{apiVersion: v1, kind: Secret, metadata: {name: db}, stringData: {u: postgres, p: any}}";
        stack.submit(secret)?;
        let login = "userNameSecret: {name: db, key: u}, passwordSecret: {name: db, key: p}";
        let field = format!("postgresql: {{host: 127.0.0.1, port: {port}, database: {name}, {login}}}");
        Ok(Self { stack, url, field })
    }

    fn sql(&self, statement: &str) -> Result<String> {
        self.stack.postgres().sql(&self.url, statement)
    }

    fn wait_for(&self, select: &str, expected: &str) -> Result<()> {
        self.stack.wait_for(&format!("{select} is {expected}"), || {
            Ok((self.sql(select)? == expected).then_some(()))
        })
    }
}

fn status_label(stack: &Stack, name: &str) -> Result<Option<String>> {
    Ok(stack.workflow(name)?.metadata.labels.remove(ARCHIVING_STATUS))
}

#[test]
fn a_finished_workflow_outlives_its_ttl_until_argos_archive_has_all_its_nodes() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    let argo = Database::create(&stack)?;
    let selector = "archiveLabelSelector: {matchExpressions: [{key: private, operator: DoesNotExist}]}";
    let persistence = format!("archive: true\nclusterName: east\n{selector}\n{}", argo.field);
    configure(&stack, json!({"persistence": persistence}))?;

    let wide = r#"
  ttlStrategy: {secondsAfterCompletion: 0}
  arguments: {parameters: [{name: odd, value: "it's \0 and \\u0000"}]}
  templates:
  - {name: main, steps: [[{name: item, template: work, withSequence: {count: '5000'}, when: '{{item}} < 2'}]]}"#;
    stack.submit(&workflow("wide", wide))?;
    stack.submit(&fan_out("private", 1, "workflowMetadata: {labels: {private: 'yes'}}"))?;
    stack.wait_for_phase("wide", "Succeeded")?;
    stack.wait_for_phase("private", "Succeeded")?;
    wait_for_log(&stack, "argo_archived_workflows")?;
    // Longer than the TTL's timer and its poll.
    std::thread::sleep(Duration::from_secs(5));
    assert!(stack.api().get(&stack.workflow_path("wide"))?["status"]["compressedNodes"].is_string());
    assert_eq!(
        [status_label(&stack, "wide")?, status_label(&stack, "private")?],
        [Some("Pending".into()), None]
    );

    // The next leader knows from the label alone.
    stack.coordinator(0).terminate()?;
    argo.sql(ARCHIVE)?;
    stack.coordinator(0).restart()?;
    stack.wait_for("its TTL deletes it", || Ok((stack.workflows()?.len() == 1).then_some(())))?;
    let stored = argo.sql(
        "SELECT clustername, instanceid, name, phase, finishedat >= startedat,
           (SELECT count(*) FROM jsonb_object_keys(workflow #> '{status,nodes}')),
           workflow -> 'status' ? 'compressedNodes', workflow #>> '{spec,arguments,parameters,0,value}'
         FROM argo_archived_workflows",
    )?;
    assert_eq!(stored, r"east||wide|Succeeded|t|5002|f|it's ARGO_POSTGRES_NULL_REPLACEMENT and \u0000");
    let label = format!("SELECT value FROM argo_archived_workflows_labels WHERE name = '{ARCHIVING_STATUS}'");
    assert_eq!(argo.sql(&label)?, "Persisted");
    Ok(())
}

#[test]
fn a_retry_replaces_its_row_and_the_ttl_spares_other_controllers_rows() -> Result<()> {
    let mut exit_codes = [1, 0].into_iter();
    let script = move |_: &_| Script::exit(exit_codes.next().unwrap_or_default());
    let Some(stack) = builder().script(script).start() else { return Ok(()) };
    let argo = Database::create(&stack)?;
    argo.sql(ARCHIVE)?;
    configure(&stack, json!({"persistence": format!("archive: true\n{}", argo.field)}))?;

    let phases = "SELECT string_agg(phase, ',' ORDER BY phase) FROM argo_archived_workflows";
    let is_archived = || Ok((status_label(&stack, "wf")?.as_deref() == Some("Archived")).then_some(()));
    stack.submit(&fan_out("wf", 1, ""))?;
    stack.wait_for("it is archived", is_archived)?;
    assert_eq!(argo.sql(phases)?, "Failed");
    stack.tiphys(&["retry", "wf"])?;
    argo.wait_for(phases, "Succeeded")?;
    stack.wait_for("it is archived again", is_archived)?;

    argo.sql(&format!(
        "INSERT INTO argo_archived_workflows
         SELECT phase, 'old', phase, '{}', '{{}}', '2001-01-01', '2001-01-01', cluster, instance
         FROM (VALUES ('ours', 'default', ''), ('west', 'west', ''), ('blue', 'default', 'blue'))
           AS rows (phase, cluster, instance)",
        stack.namespace()
    ))?;
    configure(&stack, json!({"persistence": format!("archive: true\narchiveTTL: 1d\n{}", argo.field)}))?;
    argo.wait_for(
        "SELECT string_agg(phase, ',' ORDER BY lower(phase)) FROM argo_archived_workflows",
        "blue,Succeeded,west",
    )
}

#[test]
fn a_semaphore_follows_argos_table_and_waits_while_that_cannot_be_read() -> Result<()> {
    let Some(stack) = builder().script(|_| Script::hold()).start() else { return Ok(()) };
    let (argo, namespace) = (Database::create(&stack)?, stack.namespace());
    configure(&stack, json!({"synchronization": format!("limitTableName: sizes\n{}", argo.field)}))?;
    let locked = |name, key: &str| {
        let lock = format!("synchronization: {{semaphores: [{{database: {{key: {key}}}}}]}}");
        let steps = "[[{name: item, template: locked, withSequence: {count: '5'}}]]";
        let template =
            format!("{{name: locked, {lock}, container: {{image: 'busybox:local', command: ['true']}}}}");
        workflow(name, &format!("\n  templates:\n  - {{name: main, steps: {steps}}}\n  - {template}"))
    };
    stack.submit(&locked("sized", "seats"))?;
    wait_for_log(&stack, "Argo's database at 127.0.0.1")?;
    argo.sql(&format!(
        "CREATE TABLE sizes AS SELECT '{namespace}/seats'::varchar(256) AS name, 2 AS sizelimit"
    ))?;
    wait_for_running_pods(&stack, 2)?;
    argo.sql("UPDATE sizes SET sizelimit = 3")?;
    wait_for_running_pods(&stack, 3)?;
    stack
        .sql(&format!("INSERT INTO semaphores (namespace, name, size) VALUES ('{namespace}', 'seats', 4)"))?;
    wait_for_running_pods(&stack, 4)?;

    stack.submit(&locked("unsized", "none"))?;
    let ended = stack.wait_for_workflow("unsized", "ends", |it| it.is_finished())?;
    assert!(
        ended.status.nodes.values().any(|node| node.message.contains(r#"Argo's table "sizes", has no size"#))
    );
    Ok(())
}
