//! Artifacts at a plain URL: GET to read, PUT to write.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Identity, Method, Response, StatusCode};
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
