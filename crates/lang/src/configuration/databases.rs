//! The keys `persistence` and `synchronization`: what Argo keeps in its own database.

use std::net::IpAddr;
use std::time::Duration;

use tiphys_model::LabelSelector;

use super::Reading;
use super::values::{Result, boolean, count, entries, expected, members, text};
use crate::field::At;

const SSL_MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ArgoDatabase {
    pub host: String,
    pub port: u16,
    pub name: String,
    pub ssl_mode: String,
    /// The ConfigMap's, which has the Secrets.
    pub namespace: String,
    pub user: SecretKey,
    pub password: SecretKey,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SecretKey {
    pub name: String,
    pub key: String,
}

/// The archive that Argo Server shows.
#[derive(Clone, Debug, PartialEq)]
pub struct ArgoArchive {
    pub is_wanted: bool,
    pub database: Option<ArgoDatabase>,
    pub cluster: String,
    pub selector: LabelSelector,
    /// `None` is for ever.
    pub ttl: Option<Duration>,
}

/// The sizes of semaphores that Argo Server edits.
#[derive(Clone, Debug, PartialEq)]
pub struct ArgoSizes {
    pub database: Option<ArgoDatabase>,
    pub table: String,
}

impl Default for ArgoArchive {
    fn default() -> Self {
        let (cluster, selector) = ("default".into(), LabelSelector::default());
        Self { is_wanted: false, database: None, cluster, selector, ttl: None }
    }
}

impl Default for ArgoSizes {
    fn default() -> Self {
        Self { database: None, table: "sync_limit".into() }
    }
}

impl ArgoArchive {
    /// Where finished Workflows are to be written, if anywhere.
    pub fn target(&self) -> Option<&ArgoDatabase> {
        self.database.as_ref().filter(|_| self.is_wanted)
    }
}

impl ArgoDatabase {
    /// Argo's controller runs beside its ConfigMap, so a host with no dot is a Service of that namespace.
    pub(super) fn locate(&mut self, home: &str, own: &str) {
        let is_service =
            !self.host.contains('.') && self.host != "localhost" && self.host.parse::<IpAddr>().is_err();
        if is_service && home != own {
            self.host = format!("{}.{home}.svc", self.host);
        }
        self.namespace = home.into();
    }
}

/// `None`, with a warning, if Tiphys cannot log in to it.
pub(super) fn postgresql(at: &At, out: &mut Reading) -> Result<Option<ArgoDatabase>> {
    const FIELDS: [&str; 10] = [
        "host",
        "port",
        "database",
        "ssl",
        "sslMode",
        "userNameSecret",
        "passwordSecret",
        "tableName",
        "azureToken",
        "awsRDSToken",
    ];
    let [host, port, name, ssl, ssl_mode, user, password, _, tokens @ ..] = members(at, FIELDS)?;
    for token in tokens {
        if entries(&token)?.iter().any(|(name, it)| name.eq_ignore_ascii_case("enabled") && it.value == true)
        {
            out.warn(&token, "Tiphys logs in only with a password, so it does not use this database");
            return Ok(None);
        }
    }
    let address = required(&host)?;
    let (address, port) = match (count(&port)?.filter(|port| *port != 0), address.rsplit_once(':')) {
        (Some(number), _) => (&*address, number.try_into().map_err(|_| expected(&port, "a port"))?),
        (None, Some((name, port))) => (name, port.parse().map_err(|_| expected(&host, "HOST or HOST:PORT"))?),
        (None, None) => (&*address, 5432),
    };
    let mode = match (boolean(&ssl)?, text(&ssl_mode)?.filter(|mode| !mode.is_empty())) {
        (None | Some(false), _) => "disable".into(),
        (_, None) => "prefer".into(),
        (_, Some(mode)) if SSL_MODES.contains(&&*mode) => mode,
        _ => return Err(expected(&ssl_mode, &SSL_MODES.join(", "))),
    };
    Ok(Some(ArgoDatabase {
        host: address.trim_matches(['[', ']']).into(),
        port,
        name: required(&name)?,
        ssl_mode: mode,
        namespace: String::new(),
        user: secret_key(&user)?,
        password: secret_key(&password)?,
    }))
}

pub(super) fn selector(at: &At) -> Result<LabelSelector> {
    members(at, ["matchLabels", "matchExpressions"])?;
    Ok(LabelSelector::from_json(at.value))
}

fn secret_key(at: &At) -> Result<SecretKey> {
    let [name, key, _] = members(at, ["name", "key", "optional"])?;
    Ok(SecretKey { name: required(&name)?, key: required(&key)? })
}

fn required(at: &At) -> Result<String> {
    text(at)?.filter(|text| !text.is_empty()).ok_or_else(|| expected(at, "text"))
}
