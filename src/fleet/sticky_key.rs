//! Hashes the ids of sessions, sequences and stored responses.

use std::hash::Hasher;
use std::sync::OnceLock;

use siphasher::sip::SipHasher13;

use crate::host::random_number;

static HASH_KEY: OnceLock<[u64; 2]> = OnceLock::new();

pub(super) fn hash_key() -> [u64; 2] {
    *HASH_KEY.get_or_init(|| [random_number(), random_number()])
}

/// Call before the first request.
pub fn inherit_the_hash_key(key: [u64; 2]) {
    HASH_KEY.get_or_init(|| key);
}

/// The hash has a secret key, so that a client cannot make its sticky key collide with another client's.
/// Its results are in the hand-over state, so every version must compute the same.
pub fn key_of(parts: &[&[u8]]) -> u64 {
    let [low, high] = hash_key();
    let mut hasher = SipHasher13::new_with_keys(low, high);
    for part in parts {
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish()
}
