//! `tiphys trial-database`: the init container that gives the trial PostgreSQL a password and a certificate.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value, json};
use tiphys_cluster::{Kind, Kubernetes, Objects};

use super::authority::Authority;
use crate::exit::{CommandResult, usage};

#[derive(clap::Args)]
pub struct Flags {
    /// The Secret to fill in, in this pod's namespace
    #[arg(long, value_name = "NAME")]
    secret: String,
    /// The name under which the servers reach the database
    #[arg(long)]
    host: String,
}

pub async fn run(Flags { secret: name, host }: Flags) -> CommandResult {
    let cluster = Kubernetes::connect(None).await.map_err(usage)?;
    let namespace = cluster.default_namespace();
    let secret = cluster.get(Kind::Secret, namespace, &name).await?;
    let data = complete(&secret["data"], &host).with_context(|| format!("the Secret {name}"))?;
    if let Some(data) = data {
        let patch =
            json!({"metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]}, "data": data});
        cluster.patch(Kind::Secret, namespace, &name, &patch).await?;
        println!("made a password and a certificate, in the Secret {name}");
    }
    Ok(())
}

/// A Secret's new data, unless it has all of it. What it has in part is replaced, since we did not make it.
fn complete(data: &Value, host: &str) -> Result<Option<Map<String, Value>>> {
    let (authority, password) = (Authority::generate()?, format!("{:032x}", rand::random::<u128>()));
    let server = authority.issue(vec![host.into()])?;
    let made = [
        ("url", format!("postgres://tiphys:{password}@{host}/tiphys?sslmode=verify-full")),
        ("password", password),
        ("ca.crt", authority.certificate().into()),
        ("tls.crt", server.certificate),
        ("tls.key", server.key),
    ];
    if made.iter().all(|(key, _)| data[key].is_string()) {
        return Ok(None);
    }
    let url = String::from_utf8(BASE64_STANDARD.decode(data["url"].as_str().unwrap_or_default())?)?;
    ensure!(
        url.is_empty() || url.contains(&format!("@{host}")),
        "its url is another database's: apply deploy/overlays/external-database, which has no trial database"
    );
    Ok(Some(
        made.into_iter().map(|(key, value)| (key.into(), BASE64_STANDARD.encode(value).into())).collect(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_url(url: &str) -> Value {
        json!({"url": BASE64_STANDARD.encode(url), "password": BASE64_STANDARD.encode("known")})
    }

    #[test]
    fn each_install_gets_a_password_of_its_own_and_keeps_it() {
        let [first, second] = [(); 2].map(|()| complete(&Value::Null, "db").unwrap().unwrap());
        assert_ne!(first["password"], second["password"]);
        assert_eq!(complete(&first.into(), "db").unwrap(), None);
    }

    #[test]
    fn a_password_that_we_did_not_make_is_replaced_and_another_databases_url_is_not() {
        let given = with_url("postgres://tiphys:known@db/tiphys");
        assert_ne!(complete(&given, "db").unwrap().unwrap()["password"], given["password"]);
        assert!(complete(&with_url("postgres://tiphys:known@production/tiphys"), "db").is_err());
    }
}
