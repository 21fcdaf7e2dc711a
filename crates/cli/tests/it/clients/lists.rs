//! Lists that are longer than a page.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;
use tiphys_loadtest::stack::Stack;

use super::{ONE_STEP, builder, workflow};

fn get(stack: &Stack, path: &str) -> Result<Value> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let request = client.get(stack.api_url()? + path).bearer_auth(stack.token()?);
    Ok(tokio::runtime::Runtime::new()?.block_on(async { request.send().await?.json().await })?)
}

fn names(list: &Value) -> BTreeSet<&str> {
    list["items"].as_array().into_iter().flatten().filter_map(|it| it["metadata"]["name"].as_str()).collect()
}

#[test]
fn a_list_without_a_limit_is_whole() -> Result<()> {
    let Some(stack) = builder().start() else { return Ok(()) };
    stack.submit(&workflow("live", ONE_STEP))?;
    stack.wait_for_phase("live", "Succeeded")?;
    let namespace = stack.namespace();
    stack.sql(
        "INSERT INTO runs (uid, namespace, name, phase, finished_at, object_exists, settled, planned, labels, message, spec)
         SELECT n, namespace, 'old-' || n, phase, finished_at, false, true, 0, labels, message, spec
         FROM runs, generate_series(1, 2100) n",
    )?;
    for path in [
        format!("/api/v1/workflows/{namespace}?"),
        format!("/api/v1/archived-workflows?namespace={namespace}&"),
    ] {
        let whole = get(&stack, &format!("{path}fields=metadata,items.metadata.name"))?;
        assert_eq!((names(&whole).len(), &whole["metadata"]["continue"]), (2101, &Value::Null), "{path}");
        assert!(whole["items"][2100]["status"].is_null());
        let page = get(&stack, &format!("{path}listOptions.limit=1500"))?;
        assert_eq!(
            (names(&page).len(), page["metadata"]["continue"].as_str()),
            (1000, Some("1000")),
            "{path}"
        );
    }
    Ok(())
}
