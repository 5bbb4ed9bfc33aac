//! Damages well-formed input at random. For a long run, set `FUZZ_ROUNDS`.

use fastrand::Rng;
use http::Method;

use super::*;
use crate::protocol::kserve::{self, Route};
use crate::protocol::prometheus::Families;
use crate::protocol::response_id::IdFinder;
use crate::protocol::{ollama, openai, tfserving};

const SAMPLES: [&[u8]; 7] = [
    br#"{"model":"m","messages":[{"content":"a\"b"}],"inputs":[{"parameters":{"shared_memory_region":"r"},"data":[1,[2]]}],"parameters":{"sequence_id":1,"sequence_end":true},"device_id":3}"#,
    b"\x0a\x01m\x22\x11\x0a\x0bsequence_id\x12\x02\x10\x07\x2a\x1d\x22\x1b\x0a\x14shared_memory_region\x12\x03\x1a\x01r\x3a\x02ab\x18\x03",
    b"\x0a\x05\x0a\x03\x0a\x01m\x09\x01\x02\x03\x04\x05\x06\x07\x08\x12\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"--b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nm\r\n--b--",
    br#"[{"name":"r","device_id":0,"byte_size":1}]"#,
    b"/v2/cudasharedmemory/region/a%ff/register",
    b"/v2/repository/models/m/load",
];

fn damaged(draw: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..draw.usize(..4) {
        let (at, donor) = (draw.usize(..=bytes.len()), SAMPLES[draw.usize(..SAMPLES.len())]);
        let (removed, from) = (at..bytes.len().min(at + draw.usize(..3).pow(4)), draw.usize(..donor.len()));
        let inserted = [&[][..], &[draw.u8(..)], &[draw.u8(..16)], &donor[from..donor.len().min(from + 12)]]
            [draw.usize(..4)]
        .to_vec();
        bytes.splice(removed, inserted);
    }
    bytes
}

#[test]
fn no_input_makes_an_inspector_panic_or_depend_on_chunking() {
    for seed in 0..std::env::var("FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap()) {
        let draw = &mut Rng::with_seed(seed);
        let bytes = damaged(draw, SAMPLES[seed as usize % SAMPLES.len()].to_vec());
        let encoding = [Some(Encoding::Gzip), Some(Encoding::Deflate)].get(draw.usize(..32)).copied().flatten();
        let body = if draw.u8(..4) == 0 { damaged(draw, framed(&bytes, encoding)) } else { framed(&bytes, encoding) };
        let [one, other] = [0, 1].map(|cut| scanned(Schema::Infer, encoding, &body, 2 * seed + cut).0);
        assert!(encoding.is_some() || one == other, "seed {seed}");
        scanned(Schema::NameAt(&[1, 1, 1]), encoding, &body, seed);
        tfserving::models_in_reload(&bytes);

        let _ = (kserve::read_infer(&bytes), openai::read_form(&bytes), tfserving::reload_error(&bytes));
        for path in ["/v1/responses", "/v1/messages", "/api/generate"] {
            let parts =
                openai::read_json(path, &bytes).prompt.into_iter().chain(ollama::read_json(path, &bytes).0.prompt);
            assert!(parts.into_iter().all(|part| bytes.get(part).is_some()), "seed {seed}");
        }
        IdFinder::default().feed(&bytes);
        let _ = Families::read(&String::from_utf8_lossy(&bytes), &[("gpu", "0")], usize::MAX);
        for is_grpc in [false, true] {
            kserve::memory::with_device_id(is_grpc, &bytes, 1);
            kserve::memory::merge_status(is_grpc, &[&bytes], |_, _, own| own);
            for path in [&String::from_utf8_lossy(&bytes), "/v2/cudasharedmemory/region/a/register", "/v2/logging"] {
                if let Route::Admin(admin) = kserve::http_route(&Method::POST, path) {
                    kserve::read_admin(admin, is_grpc, &bytes);
                }
            }
        }
    }
}
