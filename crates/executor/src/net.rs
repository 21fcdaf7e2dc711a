//! HTTP clients that work in an image with no certificates.

use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use reqwest::{Certificate, ClientBuilder, Response};

const SYSTEM_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Trusts the public authorities, the image's if it has any, and those in the PEM text `extra`.
pub fn client(extra: Option<&str>) -> Result<ClientBuilder> {
    let public =
        webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().filter_map(|der| Certificate::from_der(der).ok());
    let system =
        fs::read(env::var_os("SSL_CERT_FILE").unwrap_or_else(|| SYSTEM_BUNDLE.into())).unwrap_or_default();
    let system = Certificate::from_pem_bundle(&system).unwrap_or_default();
    let extra = Certificate::from_pem_bundle(extra.unwrap_or_default().as_bytes())
        .context("reading a CA certificate")?;
    Ok(reqwest::Client::builder()
        .tls_certs_only(public.chain(system).chain(extra))
        .user_agent(concat!("tiphys-executor/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(30)))
}

/// A URL may hold a credential, so it stays out of messages.
pub fn redact(error: reqwest::Error) -> anyhow::Error {
    let host = error.url().and_then(|url| url.host_str()).map(str::to_owned);
    let error = anyhow::Error::from(error.without_url());
    match host {
        Some(host) => error.context(host),
        None => error,
    }
}

pub async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(redact)? {
        ensure!(
            body.len() + chunk.len() <= limit,
            "the response is larger than the limit of {} MiB",
            limit >> 20
        );
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Pauses that double from a fifth of a second to ten.
pub fn pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(Duration::from_millis(200)), |last| {
        Some((*last * 2).min(Duration::from_secs(10)))
    })
}

/// Keeps a user's text to one segment or one value of a URL.
pub fn escape(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    text.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") })
        .collect()
}
