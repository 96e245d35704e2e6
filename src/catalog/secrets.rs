//! Keeps conninfos and capture secrets out of this database's own publications.
//!
//! `FOR ALL TABLES` takes in every logged table, ours too. A sequence is logged and dumped like a table, but never
//! published. So the secrets are stored encrypted, and the key is the upper halves of four sequences: a script that
//! moves every sequence on a little does not change it.
use crate::error::{Error, Kind, Result};
use crate::pg::{shared, spi, text};
use chacha20poly1305::aead::Aead;
use chacha20poly1305::{ChaCha20Poly1305, KeyInit, Nonce};

/// No conninfo starts in this way.
const MARK: &str = "sealed:";
const NONCE_BYTES: usize = 12;

fn cipher() -> Result<ChaCha20Poly1305> {
    let sql = "SELECT encode(sha256(int8send(a.last_value >> 32) || int8send(b.last_value >> 32)
                             || int8send(c.last_value >> 32) || int8send(d.last_value >> 32)), 'hex')
        FROM receiver.key_1 a, receiver.key_2 b, receiver.key_3 c, receiver.key_4 d";
    let key = hex::decode(spi::one(sql, &[])?.text()).unwrap_or_default();
    ChaCha20Poly1305::new_from_slice(&key).map_err(|_| cannot_seal())
}

fn cannot_seal() -> Error {
    Error::coded(Kind::Local, "XX000", "could not encrypt a subscription's secret")
}

pub fn is_sealed(stored: &str) -> bool {
    stored.starts_with(MARK)
}

pub fn seal(secret: &str) -> Result<String> {
    let nonce: [u8; NONCE_BYTES] = shared::random().ok_or_else(cannot_seal)?;
    // In UTF-8, since a dump may be restored in another encoding.
    let sealed = cipher()?.encrypt(&nonce.into(), text::portable(secret).as_bytes()).map_err(|_| cannot_seal())?;
    Ok(format!("{MARK}{}{}", hex::encode(nonce), hex::encode(sealed)))
}

/// Leaves alone what is not sealed, and what the key does not open.
pub fn open(stored: &mut String) -> Result {
    let Some(bytes) = stored.strip_prefix(MARK).and_then(|digits| hex::decode(digits).ok()) else { return Ok(()) };
    if let Some((nonce, sealed)) = bytes.split_first_chunk::<NONCE_BYTES>()
        && let Ok(secret) = cipher()?.decrypt(&Nonce::from(*nonce), sealed)
    {
        *stored = text::from_portable(&secret);
    }
    Ok(())
}

fn passing_cipher() -> Result<ChaCha20Poly1305> {
    let fresh = shared::random().ok_or_else(cannot_seal)?;
    Ok(ChaCha20Poly1305::new(&super::registry::with(|registry| *registry.passing_key.get_or_insert(fresh)).into()))
}

/// With a key that only shared memory has.
pub fn seal_until_restart(bytes: &[u8]) -> Result<Vec<u8>> {
    let nonce: [u8; NONCE_BYTES] = shared::random().ok_or_else(cannot_seal)?;
    Ok([&nonce[..], &passing_cipher()?.encrypt(&nonce.into(), bytes).map_err(|_| cannot_seal())?].concat())
}

/// `None` if the server has restarted since.
pub fn open_before_restart(bytes: &[u8]) -> Result<Option<Vec<u8>>> {
    let cipher = passing_cipher()?;
    Ok(bytes
        .split_first_chunk::<NONCE_BYTES>()
        .and_then(|(nonce, sealed)| cipher.decrypt(&Nonce::from(*nonce), sealed).ok()))
}

pub fn lost(what: &str, hint: String) -> Error {
    Error::setup(format!("the subscription's {what} cannot be decrypted"), hint)
        .detail("The sequences receiver.key_1 to key_4 have been reset, or were not restored with it.")
}
