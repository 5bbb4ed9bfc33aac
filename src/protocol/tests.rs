//! Tests the request parsers against prost's and serde_json's encoders, and against damaged input.

mod fuzz;
mod infer;
mod others;

use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use proptest::test_runner::{Config, RngSeed};

use super::grpc;
use super::inflate::Encoding;
use super::scan::{Facts, ScanState, Scanner, Schema};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn framed(message: &[u8], encoding: Option<Encoding>) -> Vec<u8> {
    let (mut gzip, mut zlib) =
        (GzEncoder::new(Vec::new(), Compression::fast()), ZlibEncoder::new(Vec::new(), Compression::fast()));
    let payload = match encoding {
        None => message.to_vec(),
        Some(Encoding::Gzip) => gzip.write_all(message).and_then(|()| gzip.finish()).unwrap(),
        Some(Encoding::Deflate) => zlib.write_all(message).and_then(|()| zlib.finish()).unwrap(),
    };
    [&[encoding.is_some().into()], &grpc::frame(&payload)[1..]].concat()
}

/// Feeds the scanner pieces of random sizes until it needs no more. Returns the facts and the number of bytes fed.
fn scanned(schema: Schema, encoding: Option<Encoding>, body: &[u8], seed: u64) -> (Facts, usize) {
    let (mut scanner, mut draw, mut fed) = (Scanner::new(schema, encoding, 1 << 20), fastrand::Rng::with_seed(seed), 0);
    let longest = draw.usize(1..200);
    while fed < body.len() && matches!(scanner.scan_state(), ScanState::Incomplete | ScanState::Probable) {
        fed += scanner.feed(&body[fed..body.len().min(fed + draw.usize(1..=longest))]);
    }
    (scanner.facts().clone(), fed)
}
