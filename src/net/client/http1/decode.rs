//! Decodes an HTTP/1 response body, wherever the read boundaries fall.

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http_body::Frame;
use httparse::Status;

use super::fields::{MOST_HEADERS, append_fields};

const BROKEN_CHUNK: &str = "its chunked body is malformed";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decoder {
    /// The number of bytes left, which is never 0.
    Length(u64),
    UntilClosed,
    ChunkSize,
    ChunkData(u64),
    ChunkEnd,
    Trailers,
    Done,
}

impl Decoder {
    pub fn of_length(length: u64) -> Self {
        if length == 0 { Self::Done } else { Self::Length(length) }
    }

    /// Takes the next frame from the front of `unread`. Returns `None` if the body has ended or more bytes are needed.
    pub fn next(&mut self, unread: &mut Bytes) -> Result<Option<Frame<Bytes>>, String> {
        while !unread.is_empty() {
            let mut take = |most: u64| unread.split_to(most.min(unread.len() as u64) as usize);
            *self = match *self {
                Self::Done => break,
                Self::UntilClosed => return Ok(Some(Frame::data(take(u64::MAX)))),
                Self::Length(left) => {
                    let data = take(left);
                    *self = Self::of_length(left - data.len() as u64);
                    return Ok(Some(Frame::data(data)));
                }
                Self::ChunkData(left) => {
                    let data = take(left);
                    *self = if left == data.len() as u64 {
                        Self::ChunkEnd
                    } else {
                        Self::ChunkData(left - data.len() as u64)
                    };
                    return Ok(Some(Frame::data(data)));
                }
                Self::ChunkSize => match httparse::parse_chunk_size(unread) {
                    // httparse would read an empty line as the last chunk.
                    Ok(Status::Complete((length, size))) if unread[0].is_ascii_hexdigit() => {
                        unread.advance(length);
                        if size == 0 { Self::Trailers } else { Self::ChunkData(size) }
                    }
                    Ok(Status::Partial) => break,
                    _ => return Err(BROKEN_CHUNK.to_owned()),
                },
                Self::ChunkEnd | Self::Trailers if unread.starts_with(b"\r\n") => {
                    unread.advance(2);
                    if *self == Self::Trailers { Self::Done } else { Self::ChunkSize }
                }
                Self::ChunkEnd if unread == &b"\r"[..] => break,
                Self::ChunkEnd => return Err(BROKEN_CHUNK.to_owned()),
                Self::Trailers => return self.trailers(unread),
            };
        }
        Ok(None)
    }

    fn trailers(&mut self, unread: &mut Bytes) -> Result<Option<Frame<Bytes>>, String> {
        let (mut fields, mut trailers) = (vec![httparse::EMPTY_HEADER; MOST_HEADERS], HeaderMap::new());
        let parsed = httparse::parse_headers(unread, &mut fields).map_err(|_| BROKEN_CHUNK)?;
        let Status::Complete((length, fields)) = parsed else { return Ok(None) };
        append_fields(&mut trailers, fields.iter(), unread)?;
        unread.advance(length);
        *self = Self::Done;
        Ok(Some(Frame::trailers(trailers)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The data, the trailers, and what is left over. `None` if the body has not ended.
    fn decode(mut decoder: Decoder, text: &[u8], step: usize) -> Result<Option<(Vec<u8>, HeaderMap, Bytes)>, String> {
        let (mut data, mut trailers, mut unread) = (Vec::new(), HeaderMap::new(), Bytes::new());
        for piece in text.chunks(step) {
            unread = [&unread, piece].concat().into();
            while let Some(frame) = decoder.next(&mut unread)? {
                data.extend(frame.data_ref().into_iter().flatten());
                trailers.extend(frame.into_trailers().unwrap_or_default());
            }
        }
        Ok((decoder == Decoder::Done).then_some((data, trailers, unread)))
    }

    #[test]
    fn a_body_is_the_same_however_it_is_cut_and_never_ends_early() {
        for (decoder, text, trailer) in [
            (Decoder::Length(12), "hello, world", None),
            (Decoder::ChunkSize, "2;a=b\r\nhe\r\n0A\r\nllo, world\r\n0\r\n\r\n", None),
            (Decoder::ChunkSize, "c\r\nhello, world\r\n000\r\nX-Sum: 7\r\n\r\n", Some("7")),
        ] {
            for step in 1..=text.len() {
                let (data, trailers, rest) = decode(decoder, format!("{text}+").as_bytes(), step).unwrap().unwrap();
                assert_eq!((&data[..], &rest[..]), (&b"hello, world"[..], &b"+"[..]));
                assert_eq!(trailers.get("x-sum").map(|sum| sum.to_str().unwrap()), trailer);
                assert_eq!(decode(decoder, &text.as_bytes()[..step - 1], 3), Ok(None));
            }
        }
    }

    #[test]
    fn broken_chunks_are_refused() {
        for text in
            ["\r\n\r\n", "g\r\n", "1\nab", "1\r\nab\r\n", "1\r\na\n0", "11111111111111111\r\n", "0\r\na b\r\n\r\n"]
        {
            for step in [1, 100] {
                assert!(decode(Decoder::ChunkSize, text.as_bytes(), step).is_err(), "{text:?}");
            }
        }
    }

    #[test]
    fn random_damage_gives_one_result_however_it_is_cut() {
        let mut draw = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut text = b"3;x\r\nabc\r\n10\r\n0123456789abcdef\r\n0\r\na: b\r\n\r\n".to_vec();
            for _ in 0..draw.usize(1..3) {
                let at = draw.usize(..text.len());
                text[at] = *draw.choice(b"\r\n0f; :\0").unwrap();
            }
            let results = [1, 7, 100].map(|step| decode(Decoder::ChunkSize, &text, step));
            assert!(results.iter().all(|result| *result == results[0]), "{}", text.escape_ascii());
        }
    }
}
