//! Groups requests by kind, so that a cheap request that succeeds does not hide an inference that fails.

/// A segment with this many digits is an id. `resnet50` and `v1` are names.
const DIGITS_OF_AN_ID: usize = 4;

/// Identifies a method and a path, without the ids in the path. A gRPC path names its method, so it is a route too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Route(pub u64);

impl Route {
    /// Runs for every request, so the hash is a cheap one (FNV-1a). A collision only merges two routes.
    pub fn of(method: &str, path: &str) -> Self {
        let add = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let mut hash = method.bytes().fold(0xcbf2_9ce4_8422_2325, add);
        for segment in path.as_bytes().split(|byte| *byte == b'/') {
            hash = add(hash, b'/');
            let digits = segment.iter().filter(|byte| byte.is_ascii_digit()).count();
            if digits < DIGITS_OF_AN_ID.min(segment.len()) {
                hash = segment.iter().copied().fold(hash, add);
            }
        }
        Self(hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_do_not_make_a_new_route_and_names_do() {
        let post = |path| Route::of("POST", path);
        assert_eq!(post("/jobs/7/run"), post("/jobs/0b9c41de-77a1/run"));
        assert_ne!(post("/v2/models/resnet50/infer"), post("/v2/models/resnet18/infer"));
        assert_ne!(post("/infer"), Route::of("GET", "/infer"));
    }
}
