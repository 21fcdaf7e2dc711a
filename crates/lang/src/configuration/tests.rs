use serde_json::json;

use super::*;

fn lines(data: Value) -> Vec<String> {
    let line = |it: &Diagnostic| format!("{:?} {it}", it.severity);
    read(&data).problems.iter().map(line).collect()
}

#[test]
fn both_forms_say_the_same() {
    let settings = [
        ("instanceID", "7"),
        ("parallelism", "10"),
        ("resourceRateLimit", "{limit: 0.5, burst: 4}"),
        ("executor", "{name: '', imagePullPolicy: Never, resources: {}, env: [{name: A, value: b}]}"),
        ("images", "{'a/b:1': {cmd: [say]}}"),
        ("persistence", "{archiveTTL: 7d, archive: true}"),
        ("failedPodRestart", "{maxRestarts: 5}"),
        ("podGCDeleteDelayDuration", "1m"),
        ("nodeEvents", "{enabled: false}"),
        ("WorkflowRestrictions", "{templatereferencing: Secure}"),
    ];
    let apart = read(&settings.into_iter().collect());
    let whole: String = settings.iter().map(|(key, value)| format!("{key}: {value}\n")).collect();
    let expected = Configuration {
        instance_id: Some("7".into()),
        parallelism: Some(10),
        argo_archive: ArgoArchive {
            is_wanted: true,
            ttl: Some(Duration::from_secs(7 * 24 * 3600)),
            ..ArgoArchive::default()
        },
        pod_rate: Some(Rate { per_second: 0.5, burst: 4.0 }),
        executor_container: Map::from_iter([
            ("imagePullPolicy".into(), json!("Never")),
            ("env".into(), json!([{"name": "A", "value": "b"}])),
        ]),
        images: [("a/b:1".into(), Image { entrypoint: vec![], cmd: vec!["say".into()] })].into(),
        archive_retention: Some(Duration::from_secs(7 * 24 * 3600)),
        replacements: Some(0),
        pod_gc_delay: Some(Duration::from_secs(60)),
        events: WantedEvents { of_nodes: false, ..WantedEvents::default() },
        restrictions: Restrictions { referencing: Referencing::Secure, ..Restrictions::default() },
        ..Configuration::default()
    };
    for reading in [apart, read(&json!({"config": whole}))] {
        assert_eq!((reading.problems, &reading.configuration), (vec![], &expected));
    }
    assert_eq!(read(&Value::Null).configuration, Configuration::default());
}

#[test]
fn an_archive_without_a_ttl_has_no_end() {
    for persistence in ["archive: true", "archiveTTL: 0s"] {
        let reading = read(&json!({"persistence": persistence}));
        assert_eq!(reading.configuration.archive_retention, Some(Duration::MAX), "{persistence}");
    }
    assert_eq!(read(&json!({"persistence": "archive: false"})).configuration.archive_retention, None);
}

#[test]
fn argos_database_is_found_as_its_controller_would_find_it() {
    let reach = |fields: &str, own: &str| {
        let login = "database: d, userNameSecret: {name: s, key: u}, passwordSecret: {name: s, key: p}";
        let mut reading = read(&json!({"synchronization": format!("postgresql: {{{login}, {fields}}}")}));
        reading.configuration.locate("argo", own);
        match (reading.configuration.argo_sizes.database, reading.problems.first()) {
            (Some(it), None) => format!("{} {} {} {}", it.host, it.port, it.ssl_mode, it.namespace),
            (_, problem) => problem.map(ToString::to_string).unwrap_or_default(),
        }
    };
    for (fields, own, expected) in [
        ("host: postgres", "tiphys", "postgres.argo.svc 5432 disable argo"),
        ("host: postgres, port: 6432, ssl: true", "argo", "postgres 6432 prefer argo"),
        ("host: 'db.test:7', sslMode: require", "tiphys", "db.test 7 disable argo"),
        ("host: '[::1]:7', ssl: true, sslMode: verify-full", "tiphys", "::1 7 verify-full argo"),
        ("host: a, awsRDSToken: {enabled: false}", "argo", "a 5432 disable argo"),
        ("host: a, awsRDSToken: {enabled: true}", "argo", "so it does not use this database"),
        ("host: a, ssl: true, sslMode: verify", "argo", "sslMode: expected disable, allow"),
        ("host: a, port: 70000", "argo", "port: expected a port"),
        ("port: 1", "argo", "host: expected text"),
    ] {
        assert!(reach(fields, own).contains(expected), "{fields}: {}", reach(fields, own));
    }
}

#[test]
fn every_key_without_a_meaning_is_named_with_its_reason() {
    for (key, reason) in KEYS.iter().filter_map(|key| Some((key.name.replace('*', "tty"), key.no_meaning()?)))
    {
        let data = match key.split_once('.') {
            Some((key, field)) => json!({key: format!("{field}: x")}),
            None => json!({&key: "x"}),
        };
        assert_eq!(lines(data), [format!("Warning data.{key}: has no meaning here: {reason}")]);
    }
}

#[test]
fn each_mistake_is_named() {
    for (data, expected) in [
        (
            json!({"workflowRestriction": ""}),
            "Error data.workflowRestriction: unknown key; did you mean \"workflowRestrictions\"?",
        ),
        (
            json!({"workflowRestrictions": "templateReferencing: strict"}),
            "Error data.workflowRestrictions.templateReferencing: expected Strict or Secure",
        ),
        (json!({"workflowRestrictions": "Strict"}), "Error data.workflowRestrictions: expected a map"),
        (
            json!({"config": "persistence: {archiveTtls: 1d}"}),
            "Error data.config.persistence.archiveTtls: unknown key; did you mean \"archiveTTL\"?",
        ),
        (
            json!({"config": "", "parallelism": "1"}),
            "Error data.config: a ConfigMap with this key can have no other",
        ),
        (json!({"config": "[1]"}), "Error data.config: expected a map"),
        (
            json!({"parallelism": "-1"}),
            "Error data.parallelism: expected a whole number that is not negative",
        ),
        (json!({"links": "[{"}), "Error data.links: line "),
        (json!({"links": "[{url: 'javascript:a()'}]"}), "Warning data.links[0]: is left out"),
        (json!({"resourceRateLimit": "burst: 1"}), "Error data.resourceRateLimit.limit: expected a number"),
        (json!({"mainContainer": "resourcs: {}"}), "Error data.mainContainer.resourcs: unknown field"),
        (
            json!({"workflowDefaults": "spec: {parallelism: x}"}),
            "Error data.workflowDefaults.spec.parallelism: expected a whole",
        ),
        (
            json!({"artifactRepository": "hdfs: {path: /a}"}),
            "Warning data.artifactRepository: Tiphys does not support",
        ),
        (
            json!({"retentionPolicy": "{completed: 1, failed: 0}"}),
            "Warning data.retentionPolicy.errored: is not set",
        ),
    ] {
        let lines = lines(data);
        assert!(matches!(&lines[..], [line] if line.starts_with(expected)), "{lines:?} is not {expected}");
    }
}

#[test]
fn anothers_restrictions_are_read_whatever_else_it_holds() {
    let strict = "{templateReferencing: Strict}";
    for data in [
        json!({"workflowRestrictions": strict, "ofALaterArgo": "[{"}),
        json!({"config": format!("ofALaterArgo: 1\nworkflowRestrictions: {strict}")}),
    ] {
        assert_eq!(read_referencing(&data), Ok(Referencing::Strict));
    }
    assert!(read_referencing(&json!({"config": "[{"})).is_err());
}

#[test]
fn a_confined_workflow_may_set_only_argos_fields_in_any_spelling() {
    let mut restrictions = Restrictions { referencing: Referencing::Strict, ..Restrictions::default() };
    let with = |restrictions: &Restrictions, mut spec: Value| {
        spec["workflowTemplateRef"] = json!({"name": "approved"});
        restrictions.violation(&json!({"spec": spec})).unwrap_or_default()
    };
    // A client in Go writes the empty ones.
    let allowed = json!({"entrypoint": "a", "arguments": {}, "artifactGC": {"strategy": "Never"}, "templates": [], "onExit": ""});
    assert_eq!(with(&restrictions, allowed), "");
    let escapes =
        json!({"ServiceAccountName": "admin", "hostNetwork": false, "artifactGC": {"podSpecPatch": "{}"}});
    let all = "fields [hostNetwork serviceAccountName artifactGC.podSpecPatch] are not permitted";
    assert!(with(&restrictions, escapes.clone()).starts_with(all));
    restrictions.also_allowed = vec!["hostNetwork".into(), "serviceAccountName".into()];
    assert!(with(&restrictions, escapes).starts_with("fields [artifactGC.podSpecPatch] are"));

    for spec in [json!({"entrypoint": "a"}), json!({"workflowTemplateRef": {}}), json!("text")] {
        assert!(restrictions.violation(&json!({"spec": spec})).unwrap().starts_with("workflows must use"));
    }
    assert_eq!(Restrictions::default().violation(&json!({})), None);
}
