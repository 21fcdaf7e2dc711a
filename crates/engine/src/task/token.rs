//! What a run's secret signs: the token with which an executor reaches its pod's parcels and no
//! other's, and the mark that tells the run's uploads from others' objects.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tiphys_model::pod::PodId;
use tiphys_model::{Settings, exec};

fn hash(secret: &str, claim: &str) -> String {
    let mut mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
    mac.update(claim.as_bytes());
    mac.finalize().into_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `secret` is the run's `Settings::secret`.
pub fn token(secret: &str, pod: &PodId) -> String {
    let claim = pod.to_string();
    format!("{claim}~{}", hash(secret, &claim))
}

/// What a run's uploads are marked with. `None` if its executor marks nothing.
pub fn upload_mark(settings: &Settings) -> Option<String> {
    (settings.executor_version > 0).then(|| hash(&settings.secret, "uploads")[..32].to_owned())
}

/// The pod that `given` is the token of. A run without a secret has no tokens.
pub fn verify_token(secret: &str, given: &str) -> Option<PodId> {
    if secret.is_empty() {
        return None;
    }
    let pod = exec::claimed_pod(given)?;
    let expected = token(secret, &pod);
    // No early exit, so that the time taken tells nothing about the hash.
    let difference = expected.bytes().zip(given.bytes()).fold(0, |difference, (a, b)| difference | (a ^ b));
    (expected.len() == given.len() && std::hint::black_box(difference) == 0).then_some(pod)
}
