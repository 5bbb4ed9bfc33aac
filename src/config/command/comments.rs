//! Finds the comments and the `~/` in a string `command`. Both count only at the start of a word, outside quotes.

/// A source line is searched for a comment's start at this many `#` signs.
const MOST_SIGNS_PER_LINE: usize = 16;

pub(super) struct Scanned<'a> {
    /// The text without its comments, split at each `~` that stands for the home folder.
    pub pieces: Vec<String>,
    pub comments: Vec<&'a str>,
}

/// Runs before variables and placeholders are read, so that a comment may hold any text.
pub(super) fn scan(text: &str) -> Scanned<'_> {
    let (mut pieces, mut piece, mut comments) = (Vec::new(), String::new(), Vec::new());
    let (mut rest, mut quote, mut starts_a_word) = (text, None, true);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '#' if starts_a_word => {
                let (comment, after) = rest.split_at(rest.find('\n').unwrap_or(rest.len()));
                comments.push(comment.trim_end());
                rest = after;
                continue;
            }
            '~' if starts_a_word && rest.starts_with("~/") => {
                pieces.push(std::mem::take(&mut piece));
                rest = &rest[1..];
                continue;
            }
            '$' if rest.starts_with("$${") => 3,
            '$' if rest.starts_with("${") => rest.find('}').map_or(rest.len(), |end| end + 1),
            // A variable after a backslash is still a variable.
            '\\' if quote != Some('\'') && !rest.starts_with("\\$") => {
                1 + rest[1..].chars().next().map_or(0, char::len_utf8)
            }
            '\'' | '"' if quote.is_none_or(|open| open == first) => {
                quote = quote.xor(Some(first));
                1
            }
            _ => first.len_utf8(),
        };
        let (token, after) = rest.split_at(length);
        starts_a_word = match token {
            "\\\n" | "\\ " => starts_a_word,
            _ => quote.is_none() && first.is_ascii_whitespace(),
        };
        piece.push_str(token);
        rest = after;
    }
    pieces.push(piece);
    Scanned { pieces, comments }
}

/// Whether YAML's folding has joined a line that is no comment to this comment. `source` is the whole file.
pub(super) fn swallows_a_line(comment: &str, source: &str) -> bool {
    let (mut lines, mut swallows) = (source.lines(), false);
    while let Some(line) = lines.next() {
        for (start, _) in line.match_indices('#').take(MOST_SIGNS_PER_LINE) {
            let on_this_line = line[start..].trim_end();
            if on_this_line.starts_with(comment) {
                return false;
            }
            if let Some(joined) = comment.strip_prefix(on_this_line) {
                swallows = swallows || has_a_line_of_words(joined, lines.clone());
            }
        }
    }
    swallows
}

fn has_a_line_of_words<'a>(mut joined: &str, following: impl Iterator<Item = &'a str>) -> bool {
    for line in following.map(str::trim) {
        joined = joined.trim_start();
        if joined.is_empty() {
            return false;
        }
        if !line.starts_with('#') {
            // The last line of a quoted value also holds the closing quote, so compare only the first letter.
            return line.chars().next() == joined.chars().next();
        }
        let Some(rest) = joined.strip_prefix(line) else { return false };
        joined = rest;
    }
    false
}
