//! A certificate authority of our own, so that TLS needs no set-up.
//!
//! Nothing that it signs expires. A server's key is made at its start and never leaves its memory, and an
//! expiry would only stop a server that has run for long, or one whose clock is wrong.

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use sha2::{Digest, Sha256};
use tiphys_store::Certified;

pub struct Authority(pub Certified);

impl Authority {
    pub fn generate() -> Result<Self> {
        let key = KeyPair::generate()?;
        Ok(Self(Certified { certificate: parameters().self_signed(&key)?.pem(), key: key.serialize_pem() }))
    }

    /// As PEM. Clients verify servers with it.
    pub fn certificate(&self) -> &str {
        &self.0.certificate
    }

    /// The token that reads `/metrics`. Every server comes to the same, and it tells nothing of the key.
    pub fn metrics_token(&self) -> String {
        Sha256::digest(&self.0.key).iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// A server's certificate for these DNS names and IP addresses.
    pub fn issue(&self, names: Vec<String>) -> Result<Certified> {
        let own_key =
            KeyPair::from_pem(&self.0.key).context("cannot read the key in the table `authority`")?;
        let mut server = CertificateParams::new(names).context("a certificate's names must be ASCII")?;
        server.distinguished_name.push(DnType::CommonName, "Tiphys");
        server.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python refuses a certificate without it, since 3.13.
        server.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = server.signed_by(&key, &Issuer::new(parameters(), own_key))?;
        Ok(Certified { certificate: certificate.pem(), key: key.serialize_pem() })
    }
}

/// Stored authorities have this name, and it is how their certificates refer to them: it must not change.
fn parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "Tiphys authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}
