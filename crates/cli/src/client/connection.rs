//! Finds the API, the token and the namespace, as the argo CLI does.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};
use serde_json::{Value, json};
use tiphys_api::client::{Client, Endpoint};

#[derive(Args, Clone)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The API, as HOST:PORT or as a URL
    #[arg(short, long, env = "ARGO_SERVER", value_name = "ADDRESS", hide_env_values = true)]
    server: Option<String>,
    /// A Kubernetes bearer token [default: that of the kubeconfig's user]
    #[arg(long, env = "ARGO_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// [default: that of the kubeconfig's context, or `default`]
    #[arg(short, long, env = "ARGO_NAMESPACE")]
    namespace: Option<String>,
    /// Whether HOST:PORT speaks TLS
    #[arg(
        long, env = "ARGO_SECURE", value_name = "BOOL", value_parser = BoolishValueParser::new(),
        action = ArgAction::Set, num_args = 0..=1, require_equals = true,
        default_value = "true", default_missing_value = "true", hide_possible_values = true,
    )]
    secure: bool,
    /// Accept any certificate
    #[arg(short = 'k', long, env = "ARGO_INSECURE_SKIP_VERIFY", value_parser = BoolishValueParser::new())]
    insecure_skip_verify: bool,
    /// A PEM file with the certificates that sign the API's
    #[arg(long, env = "TIPHYS_CERTIFICATE_AUTHORITY", value_name = "FILE")]
    certificate_authority: Option<PathBuf>,
    /// The path under which an ingress serves the API
    #[arg(long, env = "ARGO_BASE_HREF", value_name = "PATH", default_value = "", hide_default_value = true)]
    base_href: String,
}

/// The API, and the namespace that a command means.
pub struct Session {
    pub client: Client,
    pub namespace: String,
}

impl Connection {
    pub fn open(&self) -> Result<Session> {
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let server =
            given(&self.server).context("no API to talk to: set ARGO_SERVER, or pass --server HOST:PORT")?;
        let (url, printed_token) = locate(&server, self.secure, &self.base_href);
        let (token, namespace) = (printed_token.or(given(&self.token)), given(&self.namespace));
        let kubeconfig =
            if token.is_some() && namespace.is_some() { Kubeconfig::default() } else { Kubeconfig::load()? };
        let read = |file: &PathBuf| fs::read(file).with_context(|| format!("cannot read {}", file.display()));
        let mut endpoint = Endpoint {
            url,
            token,
            authority: self.certificate_authority.as_ref().map(read).transpose()?,
            skip_verify: self.insecure_skip_verify,
        };
        if endpoint.token.is_none() {
            ensure!(
                !endpoint.is_exposed(),
                "{} is plain HTTP, so the kubeconfig's token is not sent there: use https://, or set ARGO_TOKEN",
                endpoint.url
            );
            endpoint.token = kubeconfig.token()?;
        }
        let namespace = namespace.or_else(|| kubeconfig.namespace()).unwrap_or_else(|| "default".into());
        Ok(Session { client: Client::new(&endpoint)?, namespace })
    }
}

/// The API's URL, and the token of an address that `tiphys run` printed.
fn locate(server: &str, secure: bool, base_href: &str) -> (String, Option<String>) {
    let (address, token) =
        server.split_once("#token=").map_or((server, None), |(a, t)| (a, Some(t.to_owned())));
    let scheme = match secure {
        _ if address.contains("://") => "",
        true => "https://",
        false => "http://",
    };
    (format!("{scheme}{}/{}", address.trim_end_matches('/'), base_href.trim_matches('/')), token)
}

/// The files that `KUBECONFIG` lists. The first that has an entry wins.
#[derive(Default)]
struct Kubeconfig(Vec<(PathBuf, Value)>);

impl Kubeconfig {
    fn load() -> Result<Self> {
        let paths = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            Some(list) => env::split_paths(&list).collect(),
            None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
        };
        let mut files = Vec::new();
        for path in paths.into_iter().filter(|path| path.is_file()) {
            let name = path.display().to_string();
            let bytes = fs::read(&path).with_context(|| format!("cannot read {name}"))?;
            // The parser's message may quote the file, which holds secrets.
            let documents = tiphys_lang::yaml::parse(&name, &bytes)
                .ok()
                .with_context(|| format!("{name} is not YAML"))?;
            files.extend(documents.into_iter().next().map(|document| (path, document.value)));
        }
        Ok(Self(files))
    }

    /// An entry of a list such as `users`, and the folder that its paths are relative to.
    fn entry(&self, kind: &str, name: &Value) -> Option<(&Path, &Value)> {
        self.0.iter().find_map(|(path, file)| {
            let entry = file[format!("{kind}s")].as_array()?.iter().find(|entry| entry["name"] == *name)?;
            Some((path.parent()?, &entry[kind]))
        })
    }

    fn context(&self) -> Option<&Value> {
        let mut names = self.0.iter().map(|(_, file)| &file["current-context"]);
        Some(self.entry("context", names.find(|name| name.as_str().is_some_and(|name| !name.is_empty()))?)?.1)
    }

    fn namespace(&self) -> Option<String> {
        self.context()?["namespace"].as_str().filter(|name| !name.is_empty()).map(str::to_owned)
    }

    fn token(&self) -> Result<Option<String>> {
        let Some((folder, user)) = self.context().and_then(|context| self.entry("user", &context["user"]))
        else {
            return Ok(None);
        };
        if let Some(file) = user["tokenFile"].as_str().map(|file| folder.join(file)) {
            return fs::read_to_string(&file)
                .with_context(|| format!("cannot read {}", file.display()))
                .map(Some);
        }
        match user["exec"]["command"].as_str() {
            Some(program) if program.contains('/') => plugin_token(&folder.join(program), &user["exec"]),
            Some(program) => plugin_token(Path::new(program), &user["exec"]),
            None => Ok(user["token"].as_str().map(str::to_owned)),
        }
    }
}

/// Runs a credential plugin, which is how most managed clusters give out tokens.
fn plugin_token(program: &Path, exec: &Value) -> Result<Option<String>> {
    let list = |field: &str| exec[field].as_array().into_iter().flatten();
    let request =
        json!({"apiVersion": exec["apiVersion"], "kind": "ExecCredential", "spec": {"interactive": false}});
    let output = Command::new(program)
        .args(list("args").filter_map(Value::as_str))
        .envs(list("env").filter_map(|var| var["name"].as_str().zip(var["value"].as_str())))
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run the credential plugin {}", program.display()))?;
    ensure!(output.status.success(), "the credential plugin {} failed", program.display());
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    Ok(answer["status"]["token"].as_str().map(str::to_owned))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scheme_in_the_address_wins_over_the_secure_flag() {
        assert_eq!(locate("api:2746", true, ""), ("https://api:2746/".into(), None));
        assert_eq!(locate("api:2746", false, "/argo/"), ("http://api:2746/argo".into(), None));
        assert_eq!(
            locate("http://127.0.0.1:1/#token=s", true, ""),
            ("http://127.0.0.1:1/".into(), Some("s".into()))
        );
    }

    #[test]
    fn the_current_context_gives_the_namespace_and_the_token() {
        let plugin = json!({"command": "echo", "args": [r#"{"status": {"token": "fresh"}}"#]});
        let config = |current: &str| {
            Kubeconfig(vec![
                ("/a".into(), json!({"current-context": current})),
                (
                    "/b".into(),
                    json!({
                        "current-context": "other",
                        "contexts": [
                            {"name": "fixed", "context": {"user": "fixed", "namespace": "team"}},
                            {"name": "plugin", "context": {"user": "plugin"}},
                        ],
                        "users": [{"name": "fixed", "user": {"token": "t"}}, {"name": "plugin", "user": {"exec": plugin}}],
                    }),
                ),
            ])
        };
        assert_eq!(config("fixed").namespace().as_deref(), Some("team"));
        assert_eq!(config("fixed").token().unwrap().as_deref(), Some("t"));
        assert_eq!(config("plugin").token().unwrap().as_deref(), Some("fresh"));
        assert_eq!(config("missing").token().unwrap(), None);
    }
}
