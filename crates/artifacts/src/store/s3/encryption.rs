//! S3's `encryptionOptions`.

use std::collections::HashMap;
use std::io;

use argon2::{Algorithm, Argon2, Params, Version};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::request::Builder;
use md5::{Digest, Md5};
use tokio::sync::Mutex;

use crate::error::Cause;
use crate::store::{Result, Setup};
use crate::text;

/// A derivation takes 64 MiB, so a process does one at a time.
static DERIVING: Mutex<()> = Mutex::const_new(());
/// More than the objects that are in flight at once.
const KEYS_KEPT: usize = 64;

pub type Key = [u8; 32];

pub enum Encryption {
    None,
    Managed,
    Kms(String),
    Customer { password: String, bucket: String, derived: Mutex<HashMap<String, Key>> },
}

impl Encryption {
    pub fn of(setup: &Setup, is_secure: bool) -> Result<Self> {
        let options = &setup.location.bucket["encryptionOptions"];
        if options["enableEncryption"] != true {
            return Ok(Self::None);
        }
        match (setup.secret(&options["serverSideCustomerKeySecret"])?, text(&options["kmsKeyId"])) {
            (Some(_), Some(_)) => {
                Err(Cause::invalid("serverSideCustomerKeySecret and kmsKeyId cannot be set together"))
            }
            (Some(_), None) if !is_secure => Err(Cause::invalid(
                "serverSideCustomerKeySecret needs TLS, since its key is sent to the server",
            )),
            (Some(password), None) => Ok(Self::Customer {
                password: password.into(),
                bucket: setup.location.field("bucket")?.into(),
                derived: Mutex::default(),
            }),
            (None, Some(id)) => Ok(Self::Kms(id.into())),
            (None, None) => Ok(Self::Managed),
        }
    }

    /// For a request that makes an object.
    pub async fn for_new(&self, request: Builder, object: &str) -> Result<Builder> {
        const KIND: &str = "x-amz-server-side-encryption";
        match self {
            Self::Managed => Ok(request.header(KIND, "AES256")),
            Self::Kms(id) => Ok(request.header(KIND, "aws:kms").header(format!("{KIND}-aws-kms-key-id"), id)),
            Self::None | Self::Customer { .. } => Ok(with_key(request, self.key(object).await?)),
        }
    }

    /// The customer's key for one object.
    pub async fn key(&self, object: &str) -> Result<Option<Key>> {
        let Self::Customer { password, bucket, derived } = self else { return Ok(None) };
        if let Some(key) = derived.lock().await.get(object) {
            return Ok(Some(*key));
        }
        let (password, salt) = (password.clone(), format!("{bucket}{object}"));
        let turn = DERIVING.lock().await;
        let key =
            tokio::task::spawn_blocking(move || derive(&password, &salt)).await.map_err(io::Error::other)?;
        drop(turn);
        let key = key.map_err(|error| Cause::invalid(format!("deriving its encryption key: {error}")))?;
        let mut derived = derived.lock().await;
        if derived.len() >= KEYS_KEPT {
            derived.clear();
        }
        derived.insert(object.into(), key);
        Ok(Some(key))
    }

    /// Tiphys 0.1.0 stored objects under the Secret's own 32 bytes.
    pub fn underived_key(&self) -> Option<Key> {
        match self {
            Self::Customer { password, .. } => password.as_bytes().try_into().ok(),
            _ => None,
        }
    }
}

pub fn with_key(request: Builder, key: Option<Key>) -> Builder {
    let Some(key) = key else { return request };
    request
        .header("x-amz-server-side-encryption-customer-algorithm", "AES256")
        .header("x-amz-server-side-encryption-customer-key", STANDARD.encode(key))
        .header("x-amz-server-side-encryption-customer-key-md5", STANDARD.encode(Md5::digest(key)))
}

/// The parameters are those of minio-go's `DefaultPBKDF`, which Argo uses.
fn derive(password: &str, salt: &str) -> argon2::Result<Key> {
    let mut key = Key::default();
    let params = Params::new(64 * 1024, 1, 4, Some(key.len()))?;
    let argon = Argon2::new(Algorithm::Argon2id, Version::V0x13, params);
    argon.hash_password_into(password.as_bytes(), salt.as_bytes(), &mut key)?;
    Ok(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected key is what minio-go gives, in the version that Argo v4.1.2 uses.
    #[tokio::test]
    async fn a_customers_key_is_derived_as_argo_derives_it() {
        let encryption = Encryption::Customer {
            password: "a password".into(),
            bucket: "my-bucket".into(),
            derived: Mutex::default(),
        };
        let key = encryption.key("reports/a.csv").await.unwrap().unwrap();
        assert_eq!(STANDARD.encode(key), "PE55BdDHyqpxtCw/5TEe+PT2/BJ7c+sCZt1cmByMeQc=");
    }
}
