//! The executor's calls to the API. An outage only delays the attempt's two parcels.

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use reqwest::{Client, Method};
use tiphys_model::exec::{self, Link};

use crate::net;

/// The statuses that another try cannot change.
const REFUSALS: [u16; 6] = [400, 401, 403, 404, 410, 413];
/// Enough for the largest parcel at half a megabyte a second.
const TRY_TIMEOUT: Duration = Duration::from_secs(600);
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn download(link: &Link) -> Result<Vec<u8>> {
    exchange(link, Method::GET, exec::TASK_ROUTE, Bytes::new()).await
}

pub async fn upload(link: &Link, parcel: Bytes) -> Result<()> {
    exchange(link, Method::PUT, exec::REPORT_ROUTE, parcel).await.map(drop)
}

pub async fn report_progress(link: &Link, (done, total): (u32, u32)) -> Result<()> {
    let (client, url) = connect(link, exec::PROGRESS_ROUTE, PROGRESS_TIMEOUT)?;
    client
        .put(url)
        .bearer_auth(&link.token)
        .body(format!("{done}/{total}"))
        .send()
        .await?
        .error_for_status()?;
    Ok(())
}

fn connect(link: &Link, route: &str, timeout: Duration) -> Result<(Client, String)> {
    // A proxy among the user's variables is for their traffic, and should not see the token.
    let client = net::client(link.ca.as_deref())?.no_proxy().timeout(timeout).build()?;
    Ok((client, format!("{}{route}", link.url.trim_end_matches('/'))))
}

async fn exchange(link: &Link, method: Method, route: &str, body: Bytes) -> Result<Vec<u8>> {
    let (client, url) = connect(link, route, TRY_TIMEOUT)?;
    let mut pauses = net::pauses();
    loop {
        let request = client.request(method.clone(), &url).bearer_auth(&link.token).body(body.clone());
        let trouble = match request.build().map(|request| client.execute(request))?.await {
            Ok(response) if response.status().is_success() => {
                match net::body(response, exec::MAX_PARCEL_BYTES).await {
                    Ok(body) => return Ok(body),
                    Err(error) => format!("{error:#}"),
                }
            }
            Ok(response) if REFUSALS.contains(&response.status().as_u16()) => {
                bail!("{url} answered {}", response.status())
            }
            Ok(response) => response.status().to_string(),
            Err(error) => format!("{:#}", net::redact(error)),
        };
        eprintln!("tiphys: waiting for {url}: {trouble}");
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}
