//! An image's `ENTRYPOINT` and `CMD`, from its registry. The executor replaces a container's command,
//! so it must be told what the runtime would have run.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::manifest::ImageIndexEntry;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};

use crate::{Error, Kind, Objects, Result, found};

/// A tag may be moved, and the old command must not run in the new image. This is long enough that a wide
/// fan-out does not pound the registry.
const ANSWER_LIFE: Duration = Duration::from_secs(5);
const MAX_ENTRIES: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(20);
/// Of a token service's answer, and of an image's configuration. Both are usually a few KiB.
const MAX_ANSWER_BYTES: usize = 4 << 20;
const TOO_LARGE: &str = "its configuration passes the limit of 4 MiB";
const REGISTRY: &str = "the registry";
const TOKEN_SERVICE: &str = "the registry's token service";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entrypoint {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

/// All that an answer depends on. No namespace learns anything by another's credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Question {
    image: String,
    namespace: String,
    account: String,
    secrets: Vec<String>,
    architecture: Option<String>,
}

#[derive(Clone)]
struct Found {
    digest: String,
    entrypoint: Entrypoint,
}

#[derive(Default)]
struct Answer {
    /// With the time at which it expires.
    current: OnceCell<(Instant, Result<Found>)>,
    /// What was found before. It holds while the tag has not moved, or the registry is down.
    earlier: Option<Found>,
}

#[derive(Default)]
pub struct Images {
    answers: Mutex<HashMap<Question, Arc<Answer>>>,
}

impl Images {
    /// Asks with the pull secrets of the pod whose `spec` this is. Concurrent callers share one request.
    pub async fn entrypoint(
        &self,
        objects: &dyn Objects,
        namespace: &str,
        spec: &Value,
        image: &str,
    ) -> Result<Entrypoint> {
        let question = Question {
            image: image.to_owned(),
            namespace: namespace.to_owned(),
            account: spec["serviceAccountName"].as_str().unwrap_or("default").to_owned(),
            secrets: pull_secrets(spec),
            architecture: spec["nodeSelector"]["kubernetes.io/arch"].as_str().map(str::to_owned),
        };
        let answer = {
            let mut answers = self.answers.lock().await;
            if answers.len() >= MAX_ENTRIES {
                answers.clear();
            }
            let answer = answers.entry(question.clone()).or_default();
            if let Some((_, expired)) = answer.current.get().filter(|(until, _)| *until < Instant::now()) {
                *answer = Arc::new(Answer { earlier: expired.clone().ok(), ..Answer::default() });
            }
            answer.clone()
        };
        let ask = async || {
            let result = match (look_up(objects, &question, answer.earlier.as_ref()).await, &answer.earlier) {
                (Err(Error::Unavailable(_)), Some(earlier)) => Ok(earlier.clone()),
                (result, _) => result,
            };
            (Instant::now() + ANSWER_LIFE, result)
        };
        answer.current.get_or_init(ask).await.1.clone().map(|found| found.entrypoint)
    }
}

fn pull_secrets(holder: &Value) -> Vec<String> {
    let secrets = holder["imagePullSecrets"].as_array().into_iter().flatten();
    secrets.filter_map(|secret| secret["name"].as_str().map(str::to_owned)).collect()
}

async fn look_up(objects: &dyn Objects, question: &Question, earlier: Option<&Found>) -> Result<Found> {
    let image = &question.image;
    let explain = |cause: &str| {
        format!("looking up the entrypoint of {image} (a `command` makes that needless): {cause}")
    };
    let reference: Reference =
        image.parse().map_err(|_| Error::Rejected(explain("it is not an image's name")))?;

    // A public image needs no secret, so trouble with reading them matters only if it is refused.
    let (logins, mut trouble) = match logins(objects, question, &reference).await {
        Ok(logins) => (logins, None),
        Err(error) => (Vec::new(), Some(error.to_string())),
    };
    let mut refusal = None;
    for login in logins.into_iter().chain([RegistryAuth::Anonymous]) {
        let attempt = async {
            let login = sign_in(&reference, login).await?;
            pull(&reference, &login, question.architecture.clone(), earlier).await.map_err(classify)
        };
        match tokio::time::timeout(TIMEOUT, attempt).await {
            Ok(Ok(found)) => return Ok(found),
            Ok(Err(Error::Rejected(cause))) => refusal = refusal.or(Some(cause)),
            Ok(Err(passing)) => trouble = Some(passing.to_string()),
            Err(_) => trouble = Some("the registry does not answer".into()),
        }
    }
    Err(match trouble {
        Some(cause) => Error::Unavailable(explain(&cause)),
        None => Error::Rejected(explain(&refusal.unwrap_or_default())),
    })
}

/// As in container runtimes, a registry on the machine itself speaks plain HTTP.
fn is_local(image: &Reference) -> bool {
    matches!(host(image.registry()), "localhost" | "127.0.0.1")
}

/// Trades a login for a token, where the registry wants one. The library would do that too, but it takes
/// any answer of the token service for a refusal, a 503 included.
async fn sign_in(image: &Reference, login: RegistryAuth) -> Result<RegistryAuth> {
    let unreachable = |who: &'static str| move |_| Error::Unavailable(format!("{who} cannot be reached"));
    let client = reqwest::Client::builder().user_agent("tiphys").build().map_err(unreachable(REGISTRY))?;
    let url =
        format!("{}://{}/v2/", if is_local(image) { "http" } else { "https" }, image.resolve_registry());
    let answer = client.get(url).send().await.map_err(unreachable(REGISTRY))?;
    if let passing @ Error::Unavailable(_) = by_status(REGISTRY, answer.status().as_u16()) {
        return Err(passing);
    }
    let header = answer.headers().get(http::header::WWW_AUTHENTICATE).and_then(|header| header.to_str().ok());
    let challenges = http_auth::parse_challenges(header.unwrap_or_default()).unwrap_or_default();
    let bearer = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
    let parameter = |wanted: &str| {
        let (_, value) = bearer?.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
        Some(value.to_unescaped())
    };
    let Some(realm) = parameter("realm").and_then(|realm| realm.parse::<reqwest::Url>().ok()) else {
        return Ok(login);
    };

    let scope = format!("repository:{}:pull", image.repository());
    let mut request = client.get(realm).query(&[("scope", scope)]);
    if let Some(service) = parameter("service") {
        request = request.query(&[("service", service)]);
    }
    if let RegistryAuth::Basic(user, password) = &login {
        request = request.basic_auth(user, Some(password));
    }
    let mut answer = request.send().await.map_err(unreachable(TOKEN_SERVICE))?;
    if !answer.status().is_success() {
        return Err(by_status(TOKEN_SERVICE, answer.status().as_u16()));
    }
    let mut grant = Vec::new();
    while grant.len() <= MAX_ANSWER_BYTES
        && let Some(chunk) = answer.chunk().await.map_err(unreachable(TOKEN_SERVICE))?
    {
        grant.extend_from_slice(&chunk);
    }
    let grant: Value = serde_json::from_slice(&grant).unwrap_or_default();
    // The library panics on a token that a header cannot hold.
    let token = grant["token"].as_str().or(grant["access_token"].as_str());
    let token = token.filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic()));
    token
        .map(|token| RegistryAuth::Bearer(token.into()))
        .ok_or(Error::Rejected(format!("{TOKEN_SERVICE} gave no token")))
}

fn by_status(who: &str, code: u16) -> Error {
    let message = format!("{who} answered {code}");
    if matches!(code, 408 | 429 | 500..) { Error::Unavailable(message) } else { Error::Rejected(message) }
}

async fn pull(
    image: &Reference,
    login: &RegistryAuth,
    architecture: Option<String>,
    earlier: Option<&Found>,
) -> Result<Found, OciDistributionError> {
    let choose = move |entries: &[ImageIndexEntry]| {
        let linux = entries.iter().filter_map(|entry| Some((entry, entry.platform.as_ref()?)));
        let linux = linux.filter(|(_, platform)| platform.os.to_string() == "linux");
        // With no node selector the node is not known yet, and entrypoints rarely differ.
        let wanted = architecture.as_deref().unwrap_or("amd64");
        linux
            .min_by_key(|(_, platform)| platform.architecture.to_string() != wanted)
            .map(|(entry, _)| entry.digest.clone())
    };
    // A client remembers its first login for a registry, so none is shared.
    let client = Client::try_from(ClientConfig {
        protocol: if is_local(image) { ClientProtocol::Http } else { ClientProtocol::Https },
        platform_resolver: Some(Box::new(choose)),
        ..ClientConfig::default()
    })?;
    // This is a HEAD, which registries do not count as a pull.
    let digest = client.fetch_manifest_digest(image, login).await?;
    if let Some(earlier) = earlier.filter(|earlier| earlier.digest == digest) {
        return Ok(earlier.clone());
    }
    let (manifest, _) = client.pull_image_manifest(image, login).await?;
    // No more than the manifest declares is taken, whatever the registry sends.
    let size = usize::try_from(manifest.config.size).ok().filter(|size| *size <= MAX_ANSWER_BYTES);
    let mut config = vec![0; size.ok_or_else(|| OciDistributionError::SpecViolationError(TOO_LARGE.into()))?];
    client.pull_blob(image, &manifest.config, std::io::Cursor::new(&mut config[..])).await?;
    let config: Value = serde_json::from_slice(&config)?;
    let words = |field: &str| serde_json::from_value(config["config"][field].clone()).unwrap_or_default();
    Ok(Found { digest, entrypoint: Entrypoint { entrypoint: words("Entrypoint"), cmd: words("Cmd") } })
}

fn host(registry: &str) -> &str {
    registry.split(':').next().unwrap_or(registry)
}

/// A server's own words stay out of the message: a user chose the server, and the worker can reach more.
fn classify(error: OciDistributionError) -> Error {
    use OciDistributionError as Oci;
    let by_status = |code: u16| by_status(REGISTRY, code);
    match error {
        Oci::RequestError(error) => match error.status() {
            Some(status) => by_status(status.as_u16()),
            None => Error::Unavailable("the registry cannot be reached".into()),
        },
        Oci::ServerError { code, .. } => by_status(code),
        Oci::RegistryError { envelope, .. } => match envelope.errors.first().map(|error| &error.code) {
            Some(OciErrorCode::Toomanyrequests) => by_status(429),
            Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => by_status(403),
            _ => Error::Rejected("the registry does not have it".into()),
        },
        Oci::UnauthorizedError { .. } | Oci::AuthenticationFailure(_) => {
            Error::Rejected("the registry refuses access".into())
        }
        Oci::ImageManifestNotFoundError(_) => {
            Error::Rejected("the registry has no such image for Linux".into())
        }
        Oci::SpecViolationError(cause) if cause == TOO_LARGE => Error::Rejected(cause),
        _ => Error::Rejected("the registry's answer is not an image".into()),
    }
}

/// As the kubelet finds them: in the pod's pull secrets, or else in its service account's.
async fn logins(objects: &dyn Objects, question: &Question, image: &Reference) -> Result<Vec<RegistryAuth>> {
    let mut names = question.secrets.clone();
    if names.is_empty() {
        let account = found(objects.get(Kind::ServiceAccount, &question.namespace, &question.account).await)?;
        names = pull_secrets(&account.unwrap_or_default());
    }
    let mut logins = Vec::new();
    for name in names {
        let secret = found(objects.get(Kind::Secret, &question.namespace, &name).await)?.unwrap_or_default();
        let read = |key: &str| {
            serde_json::from_slice::<Value>(&STANDARD.decode(secret["data"][key].as_str()?).ok()?).ok()
        };
        let entries =
            read(".dockerconfigjson").map(|config| config["auths"].clone()).or_else(|| read(".dockercfg"));
        let entries = entries.iter().filter_map(Value::as_object).flatten();
        logins
            .extend(entries.filter(|(scope, _)| covers(scope, image)).filter_map(|(_, entry)| login(entry)));
    }
    Ok(logins)
}

/// Whether a key of a Docker configuration, such as `https://index.docker.io/v1/`, is for this image.
fn covers(scope: &str, image: &Reference) -> bool {
    let scope = scope.split_once("://").map_or(scope, |(_, rest)| rest).trim_end_matches('/');
    let (registry, path) = scope.split_once('/').unwrap_or((scope, ""));
    let is_same = match registry {
        "index.docker.io" | "registry-1.docker.io" => image.registry() == "docker.io",
        _ if registry.starts_with("*.") => {
            image.registry().split_once('.').is_some_and(|(_, rest)| rest == &registry[2..])
        }
        _ => image.registry() == registry,
    };
    is_same && (matches!(path, "v1" | "v2") || image.repository().starts_with(path))
}

fn login(entry: &Value) -> Option<RegistryAuth> {
    let joined = entry["auth"].as_str().and_then(|auth| String::from_utf8(STANDARD.decode(auth).ok()?).ok());
    let apart = || Some((entry["username"].as_str()?, entry["password"].as_str()?));
    let (user, password) = joined.as_deref().and_then(|joined| joined.split_once(':')).or_else(apart)?;
    Some(RegistryAuth::Basic(user.to_owned(), password.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_the_registry_that_it_is_for() {
        for (scope, image, expected) in [
            ("https://index.docker.io/v1/", "alpine", true),
            ("https://index.docker.io/v1/", "registry.test/alpine", false),
            ("registry.test", "registry.test.other.test/a", false),
            ("registry.test:5000", "registry.test/a", false),
            ("registry.test/team", "registry.test/team/a", true),
            ("registry.test/team", "registry.test/other/a", false),
            ("*.registry.test", "eu.registry.test/a", true),
            ("*.registry.test", "a.eu.registry.test/a", false),
        ] {
            assert_eq!(covers(scope, &image.parse().unwrap()), expected, "{scope} {image}");
        }
    }
}
