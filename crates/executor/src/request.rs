//! An `http` step: one request, never repeated here, since it may not be safe to repeat.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::Method;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use tiphys_model::exec::{self, Exchange, Report};
use tiphys_model::json::list;

use crate::logs::StepLog;
use crate::net;
use crate::pod::{Exit, Pod, text};

pub async fn call(pod: &Pod, spec: &Value, log: &StepLog) -> Result<Exit> {
    let mut client = net::client(&pod.credentials.environment, None)?
        .tls_danger_accept_invalid_certs(spec["insecureSkipVerify"] == true);
    let timeout = &spec["timeoutSeconds"];
    if let Some(seconds) =
        timeout.as_u64().or_else(|| timeout.as_str()?.parse().ok()).filter(|seconds| *seconds > 0)
    {
        client = client.timeout(Duration::from_secs(seconds));
    }
    let method = text(&spec["method"]).unwrap_or("GET");
    let parsed = Method::from_bytes(method.as_bytes()).with_context(|| format!("http.method: {method:?}"))?;
    let mut request = client.build()?.request(parsed, text(&spec["url"]).context("http.url is empty")?);
    for header in list(&spec["headers"]) {
        let secret = pod.secret(&header["valueFrom"]["secretKeyRef"])?;
        let value = secret.map(|secret| secret.trim_end_matches('\n')).or(header["value"].as_str());
        request = request.header(header["name"].as_str().unwrap_or_default(), value.unwrap_or_default());
    }
    if let Some(encoded) = text(&spec["bodyFrom"]["bytes"]) {
        request = request.body(STANDARD.decode(encoded).context("http.bodyFrom.bytes is not base64")?);
    } else if let Some(body) = text(&spec["body"]) {
        request = request.body(body.to_owned());
    }

    let response = request.send().await.map_err(net::redact)?;
    let status = response.status();
    // The rest of a URL may hold a credential.
    log.line(&format!("{method} {}: {status}", response.url().origin().ascii_serialization()));
    let exchange = text(&spec["successCondition"]).map(|condition| Exchange {
        condition: condition.to_owned(),
        vars: variables(condition, spec, method, status.as_u16(), response.headers()),
    });
    let failed = exchange.is_none() && !status.is_success();
    let mut report = Report { exchange, ..Report::default() };
    report.message = failed.then(|| format!("received non-2xx response code: {}", status.as_u16()));
    report.outputs.result =
        Some(String::from_utf8_lossy(&net::body(response, exec::MAX_OUTPUT_BYTES).await?).as_ref().into());
    Ok(Exit { code: failed.into(), report: Some(report) })
}

/// Only what the condition mentions, since a report is no place for cookies. Secret headers are left out.
fn variables(
    condition: &str,
    spec: &Value,
    method: &str,
    status: u16,
    headers: &HeaderMap,
) -> BTreeMap<String, Value> {
    let given = list(&spec["headers"])
        .iter()
        .filter_map(|header| Some((header["name"].as_str()?, header["value"].as_str()?)));
    let answered = headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap_or_default()));
    let all = [
        ("request", "method", json!(method)),
        ("request", "url", spec["url"].clone()),
        ("request", "body", json!(spec["body"].as_str().unwrap_or_default())),
        ("request", "bodyBytes", json!(spec["bodyFrom"]["bytes"].as_str().unwrap_or_default())),
        ("request", "headers", as_in_go(given, condition)),
        ("response", "statusCode", json!(status)),
        ("response", "headers", as_in_go(answered, condition)),
    ];
    let mentioned =
        all.into_iter().filter(|(side, field, _)| condition.contains(side) && condition.contains(field));
    mentioned.map(|(side, field, value)| (format!("{side}.{field}"), value)).collect()
}

/// Lists of values under names like `Content-Type`.
fn as_in_go<'a>(headers: impl Iterator<Item = (&'a str, &'a str)>, condition: &str) -> Value {
    let mut map = BTreeMap::<String, Vec<&str>>::new();
    for (name, value) in headers {
        let mut canonical = String::new();
        for letter in name.chars() {
            let starts_word = canonical.is_empty() || canonical.ends_with('-');
            canonical.push(if starts_word {
                letter.to_ascii_uppercase()
            } else {
                letter.to_ascii_lowercase()
            });
        }
        if canonical != "Set-Cookie" || condition.contains("Set-Cookie") {
            map.entry(canonical).or_default().push(value);
        }
    }
    json!(map)
}
