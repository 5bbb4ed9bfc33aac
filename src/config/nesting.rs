//! Refuses brackets that nest too deeply before the YAML parser sees them, since its time grows with depth squared.

/// The parser's own limit, which it applies only after it has read the whole file.
pub(super) const MAX_DEPTH: usize = 128;
/// Brackets in plain text count too, so the check leaves room for many that are never closed.
const SURELY_TOO_DEEP: usize = 8 * MAX_DEPTH;

/// Returns the number of the line at which the nesting is clearly too deep.
pub(super) fn first_line_too_deep(text: &str) -> Option<usize> {
    let mut depth = 0_usize;
    let is_too_deep = |line: &str| {
        let (mut quote, mut last_sign, mut last) = (None, ':', ' ');
        let mut characters = line.chars();
        while let Some(c) = characters.next() {
            match (quote, c) {
                (Some('"'), '\\') => _ = characters.next(),
                (Some(open), _) if c == open => (quote, last_sign) = (None, c),
                (Some(_), _) => {}
                // A quote in the middle of a word, as in `it's`, is only text. `''` reopens the quote.
                (_, '"' | '\'') if "[{,:-?'".contains(last_sign) => quote = Some(c),
                (_, '#') if last.is_whitespace() => break,
                _ if c.is_whitespace() => {}
                _ => {
                    depth = (depth + usize::from("[{".contains(c))).saturating_sub("]}".contains(c).into());
                    last_sign = c;
                }
            }
            if depth > SURELY_TOO_DEEP {
                return true;
            }
            last = c;
        }
        false
    };
    text.lines().position(is_too_deep).map(|index| index + 1)
}
