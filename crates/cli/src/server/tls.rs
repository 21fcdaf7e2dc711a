//! Which listeners speak TLS, and for which names.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use axum::http::Uri;
use clap::builder::{PossibleValue, PossibleValuesParser};
use tiphys_store::Certified;

use super::authority::Authority;

/// The first lets Prometheus verify any server, whatever its address. The rest are for `kubectl port-forward`.
const CONSTANT_NAMES: [&str; 4] = ["tiphys", "localhost", "127.0.0.1", "::1"];

#[derive(clap::Args)]
#[group(id = "tls")]
pub struct Flags {
    /// Listeners that speak plain text although they are not on loopback, with commas between
    #[arg(long, value_name = "LISTENERS", value_delimiter = ',', value_parser = listeners())]
    plain_text: Vec<String>,
    /// More DNS names or IP addresses for the certificates that Tiphys makes, with commas between
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    tls_names: Vec<String>,
}

/// A deployment's template sets a variable to nothing where it means to leave it out.
fn listeners() -> PossibleValuesParser {
    let named = ["http", "grpc", "metrics"].map(PossibleValue::new);
    PossibleValuesParser::new(named.into_iter().chain([PossibleValue::new("").hide(true)]))
}

/// A listener, and the URL at which its peers are told to reach it.
pub struct Listener<'a> {
    /// That of its flag.
    pub name: &'static str,
    pub address: SocketAddr,
    pub url: Option<&'a str>,
}

impl Flags {
    /// The names for its certificate, or `None` if it speaks plain text.
    pub fn names(&self, listener: &Listener) -> Result<Option<Vec<String>>> {
        let Listener { name, address, url } = listener;
        if address.ip().to_canonical().is_loopback() || self.plain_text.iter().any(|plain| plain == name) {
            return Ok(None);
        }
        let mut names: BTreeSet<_> = CONSTANT_NAMES.map(String::from).into();
        names.insert(address.ip().to_string());
        names
            .extend(self.tls_names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()));
        if let Some(url) = url {
            let uri: Uri = url.parse().unwrap_or_default();
            ensure!(
                uri.scheme_str() == Some("https"),
                "--{name} {address} speaks TLS, so {url} cannot reach it: write https://, or pass --plain-text {name}"
            );
            names.extend(spellings(uri.host().unwrap_or_default()));
        }
        Ok(Some(names.into_iter().collect()))
    }

    /// `None` if it speaks plain text.
    pub fn certify(&self, listener: &Listener, authority: &Authority) -> Result<Option<Certified>> {
        self.names(listener)?.map(|names| authority.issue(names)).transpose()
    }
}

/// A host, and if it is a Service, the other names under which pods find that.
fn spellings(host: &str) -> Vec<String> {
    let host = host.trim_matches(['[', ']']);
    let mut names = vec![host.to_owned()];
    if let [service, namespace, "svc", ..] = host.split('.').collect::<Vec<_>>()[..] {
        names.push(service.into());
        names.extend(["", ".svc", ".svc.cluster.local"].map(|rest| format!("{service}.{namespace}{rest}")));
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(plain: &str, address: &str, url: Option<&str>) -> Result<Option<Vec<String>>> {
        let flags = Flags { plain_text: vec![plain.into()], tls_names: vec!["wf.example.com".into()] };
        flags.names(&Listener { name: "http", address: address.parse()?, url })
    }

    #[test]
    fn only_loopback_or_the_listeners_own_flag_means_plain_text() {
        for (plain, address, is_tls) in [
            ("", "127.0.0.1:1", false),
            ("", "[::1]:1", false),
            ("", "0.0.0.0:1", true),
            ("", "[::]:1", true),
            ("", "10.0.0.1:1", true),
            ("grpc", "0.0.0.0:1", true),
            ("http", "0.0.0.0:1", false),
        ] {
            assert_eq!(names(plain, address, None).unwrap().is_some(), is_tls, "{plain} {address}");
        }
    }

    #[test]
    fn a_certificate_covers_the_url_that_peers_are_given() {
        for (url, name) in [
            ("https://api.ns.svc:2746", "api.ns.svc"),
            ("https://api.ns.svc:2746", "api.ns.svc.cluster.local"),
            ("https://api.ns.svc.other.domain", "api.ns"),
            ("https://[fd00::7]:7070", "fd00::7"),
            ("https://10.1.2.3:7070", "wf.example.com"),
        ] {
            let names = names("", "0.0.0.0:1", Some(url)).unwrap().unwrap();
            assert!(names.iter().any(|it| it == name), "{url}: {names:?}");
        }
    }

    #[test]
    fn a_plain_url_of_a_tls_listener_is_refused() {
        let error = names("", "0.0.0.0:1", Some("http://api:1")).unwrap_err().to_string();
        assert!(error.contains("--plain-text http"), "{error}");
    }
}
