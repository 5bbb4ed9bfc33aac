//! Finds a response's id while its body streams by: `id` at the top of a JSON body, or `response.id` in an event.

/// A longer id is ignored.
const LONGEST_ID: usize = 256;
/// The id comes in the first event, so the rest of a stream is not read.
const MOST_EVENTS: usize = 4;

#[derive(Default)]
pub struct IdFinder {
    depth: usize,
    events: usize,
    is_in_a_string: bool,
    is_escaped: bool,
    /// The start of the current or last string.
    text: Vec<u8>,
    /// Whether the top-level member that is being read is `response`.
    is_in_the_response: bool,
    id_is_next: bool,
}

impl IdFinder {
    pub fn has_given_up(&self) -> bool {
        self.events >= MOST_EVENTS
    }

    /// Reads the next chunk. After it has returned the id, do not call this again.
    pub fn feed(&mut self, chunk: &[u8]) -> Option<String> {
        for byte in chunk {
            if self.is_in_a_string {
                if self.is_escaped || *byte != b'"' {
                    self.is_escaped = !self.is_escaped && *byte == b'\\';
                    self.text.extend(Some(byte).filter(|_| self.text.len() <= LONGEST_ID));
                } else if self.id_is_next && self.text.len() <= LONGEST_ID {
                    return Some(String::from_utf8_lossy(&self.text).into_owned());
                } else {
                    self.is_in_a_string = false;
                }
                continue;
            }
            match byte {
                b'{' | b'[' => (self.depth, self.id_is_next) = (self.depth + 1, false),
                // Between events there are only field names and comments.
                _ if self.depth == 0 => {}
                b'}' | b']' => {
                    self.depth -= 1;
                    self.events += usize::from(self.depth == 0);
                }
                b'"' => {
                    self.is_in_a_string = true;
                    self.text.clear();
                }
                b':' => {
                    if self.depth == 1 {
                        self.is_in_the_response = self.text == b"response";
                    }
                    self.id_is_next = self.text == b"id" && self.depth == 1 + usize::from(self.is_in_the_response);
                }
                b',' => self.id_is_next = false,
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_responses_own_id_is_found_however_the_body_is_cut() {
        for (body, id) in [
            (
                r#"{"output": [{"id": "msg"}], "text": "\\\"id\":\"x\\", "a": "id", "b": {"id": "c"}, "id" : "r1"}"#,
                Some("r1"),
            ),
            (
                ": it's \"open\nevent: response.created\ndata: {\"response\":{\"tools\":[{\"id\":\"t\"}],\"id\":\"r2\"}}\n\n",
                Some("r2"),
            ),
            (r#"{"id": null, "error": "no"}"#, None),
        ] {
            for size in [1, 7, 1000] {
                let mut finder = IdFinder::default();
                assert_eq!(body.as_bytes().chunks(size).find_map(|chunk| finder.feed(chunk)).as_deref(), id);
            }
        }
    }
}
