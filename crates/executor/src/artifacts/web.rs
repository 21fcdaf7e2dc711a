//! Artifacts at a plain URL: GET to read, PUT to write.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Client, Identity, Method, Response, StatusCode};
use serde_json::Value;

use crate::net;
use crate::pod::{list, secret, text};

const RETRIES: usize = 5;

/// False if there is nothing at the URL.
pub async fn download(place: &Value, target: &Path) -> Result<bool> {
    let mut response = send(place, None).await?;
    if response.status() == StatusCode::NOT_FOUND {
        return Ok(false);
    }
    ensure!(response.status().is_success(), "the server answered {}", response.status());
    let mut file = File::create(target)?;
    while let Some(chunk) = response.chunk().await.map_err(net::redact)? {
        file.write_all(&chunk)?;
    }
    Ok(true)
}

pub async fn upload(place: &Value, source: &Path) -> Result<()> {
    ensure!(source.is_file(), "a directory must be archived to be sent to a URL");
    let status = send(place, Some(source)).await?.status();
    ensure!(status.is_success(), "the server answered {status}");
    Ok(())
}

async fn send(place: &Value, body: Option<&Path>) -> Result<Response> {
    let (basic, certificate) = (&place["auth"]["basicAuth"], &place["auth"]["clientCert"]);
    let mut client = net::client(None)?.read_timeout(Duration::from_secs(300));
    if let (Some(cert), Some(key)) =
        (secret(&certificate["clientCertSecret"])?, secret(&certificate["clientKeySecret"])?)
    {
        client = client
            .identity(Identity::from_pem(format!("{cert}\n{key}").as_bytes()).context("auth.clientCert")?);
    }
    let client = client.build()?;
    let url = text(&place["url"]).context("http.url is empty")?;

    let bearer = oauth2_token(&client, &place["auth"]["oauth2"]).await.context("auth.oauth2")?;

    let mut pauses = net::pauses().take(RETRIES);
    loop {
        let mut request = client.request(if body.is_some() { Method::PUT } else { Method::GET }, url);
        for header in list(&place["headers"]) {
            request = request.header(
                text(&header["name"]).unwrap_or_default(),
                text(&header["value"]).unwrap_or_default(),
            );
        }
        if let Some(user) = secret(&basic["usernameSecret"])? {
            request = request.basic_auth(user, secret(&basic["passwordSecret"])?);
        }
        if let Some(token) = &bearer {
            request = request.bearer_auth(token);
        }
        if let Some(path) = body {
            request = request
                .header(CONTENT_LENGTH, path.metadata()?.len())
                .body(tokio::fs::File::open(path).await?);
        }
        let trouble = match client.execute(request.build().map_err(net::redact)?).await {
            Ok(response)
                if response.status().is_server_error()
                    || response.status() == StatusCode::TOO_MANY_REQUESTS =>
            {
                anyhow!("the server answered {}", response.status())
            }
            Ok(response) => return Ok(response),
            Err(error) => net::redact(error),
        };
        tokio::time::sleep(pauses.next().ok_or(trouble)?).await;
    }
}

/// OAuth 2's client credentials grant. `None` if the artifact does not ask for it.
async fn oauth2_token(client: &Client, oauth2: &Value) -> Result<Option<String>> {
    let Some(url) = secret(&oauth2["tokenURLSecret"])? else { return Ok(None) };
    let scopes = list(&oauth2["scopes"]).iter().filter_map(text).collect::<Vec<_>>().join(" ");
    let more = list(&oauth2["endpointParams"])
        .iter()
        .filter_map(|pair| Some((text(&pair["key"])?, text(&pair["value"])?)));
    let pairs = [("grant_type", "client_credentials"), ("scope", &scopes)].into_iter().chain(more);
    let form = pairs
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| format!("{}={}", net::escape(key), net::escape(value)));
    let credential =
        |field: &str| secret(&oauth2[field]).map(|value| net::escape(&value.unwrap_or_default()));

    let request = client
        .post(url.trim())
        .basic_auth(credential("clientIDSecret")?, Some(credential("clientSecretSecret")?));
    let request = request
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form.collect::<Vec<_>>().join("&"));
    let response =
        request.send().await.and_then(Response::error_for_status).map_err(reqwest::Error::without_url)?;
    let answer: Value = serde_json::from_slice(&net::body(response, 1 << 20).await?)?;
    Ok(Some(text(&answer["access_token"]).context("the answer has no access_token")?.to_owned()))
}
