//! The pod's line to the API, from which its items come.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use reqwest::{Client, StatusCode};
use tiphys_model::exec;
use tiphys_pool::{Reply, Request};

use crate::link::{self, Api};
use crate::{net, pod};

/// Time for the largest reply on a slow link. Until then the pod does not try another replica.
const TIMEOUT: Duration = Duration::from_secs(60);
const SILENCE: Duration = Duration::from_secs(15);
/// A network policy that shuts the pod out looks like an outage, so there must be an end.
const FIRST_ANSWER_WITHIN: Duration = Duration::from_secs(600);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

pub struct Source<'a> {
    api: &'a Api,
    client: Client,
    since: Instant,
    has_answered: Cell<bool>,
    complained_at: Cell<Option<Instant>>,
}

impl<'a> Source<'a> {
    pub fn new(api: &'a Api) -> Result<Self> {
        let client = api.client()?.timeout(TIMEOUT).read_timeout(SILENCE).build()?;
        Ok(Self {
            api,
            client,
            since: Instant::now(),
            has_answered: false.into(),
            complained_at: None.into(),
        })
    }

    /// `None` if there was no answer. After an error there never will be one.
    pub async fn ask(&self, request: Request) -> Result<Option<Reply>> {
        let error = match self.exchange(&request).await {
            Ok(reply) => {
                self.has_answered.set(true);
                return Ok(Some(reply));
            }
            Err(error) => error,
        };
        let trouble = format!("asking {} for items: {}", self.api.link.url, pod::describe(&error));
        // A pod that holds results outlasts a proxy's 404, or an older replica's.
        let is_final = match self.has_answered.get() {
            true => error.downcast_ref().and_then(reqwest::Error::status) == Some(StatusCode::UNAUTHORIZED),
            false => link::is_refusal(&error) || self.since.elapsed() > FIRST_ANSWER_WITHIN,
        };
        if is_final {
            bail!(trouble);
        }
        if self.complained_at.get().is_none_or(|at| at.elapsed() > COMPLAINT_INTERVAL) {
            self.complained_at.set(Some(Instant::now()));
            eprintln!("tiphys: {trouble}");
        }
        Ok(None)
    }

    async fn exchange(&self, request: &Request) -> Result<Reply> {
        let post = self.client.post(self.api.url(exec::POOL_ROUTE)).bearer_auth(&self.api.link.token);
        let response = post.body(serde_json::to_vec(request)?).send().await?.error_for_status()?;
        Ok(serde_json::from_slice(&net::body(response, exec::MAX_PARCEL_BYTES).await?)?)
    }
}
