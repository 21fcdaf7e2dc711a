//! Whom S3's requests are signed as, in the order of Argo's driver.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredentialProvider};

use crate::Environment;
use crate::error::Cause;
use crate::store::http::{Http, no_retries};
use crate::store::{Result, Setup};

/// What IRSA, EKS Pod Identity and ECS set. With none of them, the instance's role is asked for.
const ROLE_VARIABLES: [(&str, Key); 9] = [
    ("AWS_WEB_IDENTITY_TOKEN_FILE", Key::WebIdentityTokenFile),
    ("AWS_ROLE_ARN", Key::RoleArn),
    ("AWS_ROLE_SESSION_NAME", Key::RoleSessionName),
    ("AWS_ENDPOINT_URL_STS", Key::StsEndpoint),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", Key::ContainerCredentialsRelativeUri),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", Key::ContainerCredentialsFullUri),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", Key::ContainerAuthorizationTokenFile),
    ("AWS_METADATA_ENDPOINT", Key::MetadataEndpoint),
    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", Key::MetadataEndpoint),
];

/// An id, a secret key and a session's token.
type Keys = [Option<String>; 3];
const KEY_NAMES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

pub fn provider(setup: &mut Setup, http: &Http, region: &str) -> Result<AwsCredentialProvider> {
    let [id, key, token] = ["accessKeySecret", "secretKeySecret", "sessionTokenSecret"]
        .map(|field| setup.credential(field).map(|value| value.map(str::to_owned)));
    let mut keys = [id?, key?, token?];
    let mut builder = AmazonS3Builder::new();
    if keys[..2] == [None, None] {
        setup.use_identity()?;
        let environment = &setup.access.environment;
        if setup.location.bucket["useSDKCreds"] == true {
            keys = sdk_keys(environment)?;
        }
        for (name, setting) in ROLE_VARIABLES {
            if let Some(value) = environment.get(name) {
                builder = builder.with_config(setting, value);
            }
        }
    }
    // The signer panics on what a header cannot hold.
    if keys.iter().flatten().any(|key| key.contains(char::is_control)) {
        return Err(Cause::invalid("a credential has a line break or another control character in it"));
    }
    for (setting, value) in [Key::AccessKeyId, Key::SecretAccessKey, Key::Token].into_iter().zip(keys) {
        if let Some(value) = value {
            builder = builder.with_config(setting, value);
        }
    }
    let builder = builder.with_bucket_name("unused").with_region(region).with_retry(no_retries());
    let store = builder.with_http_connector(http.clone()).build();
    let store =
        store.map_err(|_| Cause::invalid("s3 needs both an access key and a secret key, or neither"))?;
    Ok(store.credentials().clone())
}

/// What AWS's SDK tries before a role: its variables, then a profile in a file.
fn sdk_keys(environment: &Environment) -> Result<Keys> {
    let keys = KEY_NAMES.map(|name| environment.get(name).map(|value| value.trim().to_owned()));
    let Some(path) = (if keys[0].is_none() { environment.get("AWS_SHARED_CREDENTIALS_FILE") } else { None })
    else {
        return Ok(keys);
    };
    let file = std::fs::read_to_string(path)
        .map_err(|error| Cause::invalid(format!("AWS_SHARED_CREDENTIALS_FILE: {error}")))?;
    Ok(profile(&file, environment.get("AWS_PROFILE").unwrap_or("default")))
}

fn profile(file: &str, name: &str) -> Keys {
    let heading = format!("[{name}]");
    let lines = file.lines().map(str::trim).skip_while(|line| *line != heading).skip(1);
    let settings = lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    KEY_NAMES.map(|wanted| {
        let setting = settings.clone().find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted));
        setting.map(|(_, value)| value.trim().to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_takes_nothing_from_its_neighbours() {
        let file =
            "[a]\r\naws_access_key_id = 1\r\naws_secret_access_key=x=\r\n[b]\r\naws_session_token = 2\r\n";
        assert_eq!(profile(file, "a"), [Some("1".into()), Some("x=".into()), None]);
        assert_eq!(profile(file, "c"), [None, None, None]);
    }
}
