//! Decompresses gzip and deflate in small steps, so that a small body cannot use much memory.

use std::io::Write;
use std::ops::ControlFlow;

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::HeaderValue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Gzip,
    Deflate,
}

impl Encoding {
    /// Parses `content-encoding` or `grpc-encoding`. Any other encoding is left for the worker to decode or reject.
    pub fn named(header: Option<&HeaderValue>) -> Option<Self> {
        match header?.as_bytes().trim_ascii().to_ascii_lowercase().as_slice() {
            b"gzip" | b"x-gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Deflate),
            _ => None,
        }
    }
}

pub enum Inflater {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

#[derive(Debug)]
pub struct Corrupt;

impl Inflater {
    pub fn new(encoding: Encoding) -> Self {
        match encoding {
            Encoding::Gzip => Self::Gzip(MultiGzDecoder::new(Vec::new()).into()),
            Encoding::Deflate => Self::Deflate(ZlibDecoder::new(Vec::new()).into()),
        }
    }

    /// Decompresses `input` and passes the output to `sink`. After `sink` returns `Break`, do not call this again.
    pub fn feed(&mut self, mut input: &[u8], mut sink: impl FnMut(&[u8]) -> ControlFlow<()>) -> Result<(), Corrupt> {
        // One `write` inflates no more than the decoder's own buffer holds, 32 KiB, however dense the input is.
        while !input.is_empty() {
            let (written, flushed, output) = match self {
                Self::Gzip(decoder) => (decoder.write(input), decoder.flush(), decoder.get_mut()),
                Self::Deflate(decoder) => (decoder.write(input), decoder.flush(), decoder.get_mut()),
            };
            // Take the output, so that a stalled upload keeps no buffer.
            if sink(&std::mem::take(output)).is_break() {
                return Ok(());
            }
            match (written, flushed) {
                (Ok(length @ 1..), Ok(())) => input = &input[length..],
                _ => return Err(Corrupt),
            }
        }
        Ok(())
    }
}
