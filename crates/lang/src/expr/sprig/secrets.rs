//! sprig's password hashes and encryption. Their salts follow from the scope's seed.

use aes::Aes256;
use cbc::cipher::block_padding::{NoPadding, Pkcs7};
use cbc::cipher::{BlockModeDecrypt, BlockModeEncrypt, KeyIvInit};

use super::function;
use crate::expr::context::Context;
use crate::expr::function::{Function, ok};
use crate::expr::value::Value;
use crate::expr::{Result, fail, strings};

const BLOCK: usize = 16;
const BCRYPT_COST: u32 = 10;
const BCRYPT_MAX_BYTES: usize = 72;
/// A hash is slow on purpose: it takes about as long as this many steps.
const BCRYPT_STEPS: usize = 500_000;

pub(super) const FUNCTIONS: &[Function] = &[
    function("bcrypt", 1..=1, |cx, a| ok(bcrypt(cx, a.text(0)?)?)),
    function("htpasswd", 2..=2, |cx, a| match a.text(0)? {
        user if user.contains(':') => ok(format!("invalid username: {user}")),
        user => ok(format!("{user}:{}", bcrypt(cx, a.text(1)?)?)),
    }),
    function("encryptAES", 2..=2, |cx, a| encrypt(cx, a.text(0)?, a.text(1)?)),
    function("decryptAES", 2..=2, |_, a| decrypt(a.text(0)?, a.text(1)?)),
];

fn salt(cx: &mut Context<'_>) -> [u8; BLOCK] {
    (u128::from(cx.random()) << 64 | u128::from(cx.random())).to_be_bytes()
}

fn bcrypt(cx: &mut Context<'_>, password: &str) -> Result<String> {
    if password.len() > BCRYPT_MAX_BYTES {
        return Ok(
            "failed to encrypt string with bcrypt: bcrypt: password length exceeds 72 bytes".to_owned()
        );
    }
    cx.steps(BCRYPT_STEPS)?;
    match bcrypt::hash_with_salt(password, BCRYPT_COST, salt(cx)) {
        Ok(hash) => Ok(hash.format_for_version(bcrypt::Version::TwoA)),
        Err(cause) => fail(cause.to_string()),
    }
}

/// The password itself, cut or filled with zeros.
fn key(password: &str) -> [u8; 32] {
    std::array::from_fn(|at| password.as_bytes().get(at).copied().unwrap_or(0))
}

/// The initialisation vector, then the blocks.
fn encrypt(cx: &mut Context<'_>, password: &str, text: &str) -> Result<Value> {
    if text.is_empty() {
        return ok("");
    }
    let vector = salt(cx);
    let mut buffer = [text.as_bytes(), &[0; BLOCK]].concat();
    let cipher = cbc::Encryptor::<Aes256>::new(&key(password).into(), &vector.into());
    match cipher.encrypt_padded::<Pkcs7>(&mut buffer, text.len()) {
        Ok(blocks) => ok(strings::to_base64([&vector, blocks].concat())),
        Err(cause) => fail(cause.to_string()),
    }
}

/// As in sprig, only the last byte of the padding is read.
fn decrypt(password: &str, text: &str) -> Result<Value> {
    if text.is_empty() {
        return ok("");
    }
    let plain = strings::decode_base64(text).and_then(|mut bytes| {
        let (vector, blocks) = bytes.split_first_chunk_mut::<BLOCK>()?;
        let cipher = cbc::Decryptor::<Aes256>::new(&key(password).into(), &(*vector).into());
        let padded = cipher.decrypt_padded::<NoPadding>(blocks).ok()?;
        Some(strings::from_bytes(&padded[..padded.len().checked_sub(usize::from(*padded.last()?))?]))
    });
    plain.map_or_else(|| fail("the text is damaged, or the password is wrong"), ok)
}
