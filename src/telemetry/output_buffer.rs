//! Keeps the last lines that a worker printed, across its restarts.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;

const MOST_LINES: usize = 1000;
const MOST_BYTES: usize = 256 << 10;

/// Lines are numbered across all workers, so that one number is enough as a reader's cursor.
static LINES_PRINTED: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct OutputBuffer(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    lines: VecDeque<Printed>,
    bytes: usize,
    last_forgotten: u64,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Printed {
    pub number: u64,
    pub time: SystemTime,
    pub text: String,
}

impl OutputBuffer {
    /// The number of the latest line that any worker printed.
    pub fn latest_number() -> u64 {
        LINES_PRINTED.load(Ordering::SeqCst)
    }

    pub fn push(&self, text: String) {
        // Take the number under the lock, so that a reader that sees a line's number also finds the line.
        let kept = &mut *self.0.lock();
        let number = LINES_PRINTED.fetch_add(1, Ordering::SeqCst) + 1;
        kept.bytes += text.len();
        kept.lines.push_back(Printed { number, time: SystemTime::now(), text });
        while (kept.lines.len() > MOST_LINES || kept.bytes > MOST_BYTES)
            && let Some(oldest) = kept.lines.pop_front()
        {
            (kept.bytes, kept.last_forgotten) = (kept.bytes - oldest.text.len(), oldest.number);
        }
    }

    /// Takes lines that another gpulb process has read. They keep their numbers, so that a reader's cursor holds.
    pub fn restore(&self, lines: &[Printed]) {
        let kept = &mut *self.0.lock();
        // No clock reaches a later time, and one far in the future could not be printed.
        for line in lines.iter().filter(|line| line.time <= SystemTime::now() && line.number < u64::MAX / 2) {
            LINES_PRINTED.fetch_max(line.number, Ordering::SeqCst);
            kept.bytes += line.text.len();
            kept.lines.push_back(line.clone());
        }
    }

    /// The last `most` lines whose numbers are over `after` and at most `through`, and whether there were more.
    pub fn between(&self, after: u64, through: u64, most: usize) -> (Vec<Printed>, bool) {
        let kept = self.0.lock();
        let [start, end] = [after, through].map(|bound| kept.lines.partition_point(|line| line.number <= bound));
        let first = end.saturating_sub(most).max(start).min(end);
        (kept.lines.range(first..end).cloned().collect(), first > start || kept.last_forgotten > after)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_latest_within_both_bounds_and_tells_of_a_gap() {
        let output_buffer = OutputBuffer::default();
        (0..MOST_LINES + 5).for_each(|line| output_buffer.push(line.to_string()));
        let (all, has_gap) = output_buffer.between(0, u64::MAX, usize::MAX);
        assert_eq!((all.len(), all[0].text.as_str(), has_gap), (MOST_LINES, "5", true));
        let (two, has_gap) = output_buffer.between(all[0].number, all[2].number, 2);
        assert_eq!((two.len(), two[0].text.as_str(), has_gap), (2, "6", false));

        (0..100).for_each(|_| output_buffer.push("x".repeat(MOST_BYTES / 8)));
        assert_eq!(output_buffer.between(0, u64::MAX, usize::MAX).0.len(), 8);
    }
}
