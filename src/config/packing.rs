//! Finds out whether a set of workers can fit on the GPUs together.

/// A search that takes more steps gives no answer. The problem is bin packing, which has no quick solution.
const MOST_STEPS: usize = 20_000;

/// Copies of one upstream.
#[derive(Clone, Debug)]
pub struct Copies {
    pub count: usize,
    /// On each of a copy's GPUs.
    pub bytes: u64,
    /// The inventory slots on which they may run.
    pub gpus: Vec<usize>,
    pub gpus_per_worker: usize,
    pub workers_per_gpu: usize,
}

/// One GPU's share of one copy.
struct Part<'a> {
    owner: usize,
    copies: &'a Copies,
}

struct Search<'a> {
    parts: Vec<Part<'a>>,
    room: Vec<u64>,
    /// The slot of each part that is placed so far.
    chosen: Vec<usize>,
    steps_left: usize,
}

/// `room` has the bytes of each inventory slot. Returns `None` if the search gives up.
pub fn can_fit(all: &[Copies], room: Vec<u64>) -> Option<bool> {
    let parts_of = |owner: usize| {
        let copies = &all[owner];
        std::iter::repeat_with(move || Part { owner, copies }).take(copies.count * copies.gpus_per_worker)
    };
    let mut parts: Vec<_> = (0..all.len()).flat_map(parts_of).collect();
    parts.sort_by_key(|part| (std::cmp::Reverse(part.copies.bytes), part.owner));
    let needed: u128 = parts.iter().map(|part| u128::from(part.copies.bytes)).sum();
    if needed > room.iter().map(|bytes| u128::from(*bytes)).sum() {
        return Some(false);
    }
    // The search recurses once for each part.
    (parts.len() <= 1024).then(|| Search { parts, room, chosen: Vec::new(), steps_left: MOST_STEPS }.go_on())?
}

impl Search<'_> {
    fn go_on(&mut self) -> Option<bool> {
        let Some(&Part { owner, copies }) = self.parts.get(self.chosen.len()) else { return Some(true) };
        let mut tried = Vec::new();
        for &slot in &copies.gpus {
            let own = self.chosen.iter().zip(&self.parts).filter(|(at, part)| **at == slot && part.owner == owner);
            let own = own.count();
            // Two GPUs with the same room, which the same parts may use, give the same result.
            let users: Vec<_> = self.parts.iter().map(|part| part.copies.gpus.contains(&slot)).collect();
            let state = (self.room[slot], own, users);
            if self.room[slot] < copies.bytes || own >= copies.workers_per_gpu || tried.contains(&state) {
                continue;
            }
            tried.push(state);
            self.steps_left = self.steps_left.checked_sub(1 + self.parts.len() / 16)?;
            self.room[slot] -= copies.bytes;
            self.chosen.push(slot);
            if self.go_on()? {
                return Some(true);
            }
            self.chosen.pop();
            self.room[slot] += copies.bytes;
        }
        Some(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copies(count: usize, bytes: u64) -> Copies {
        Copies { count, bytes, gpus: vec![0, 1], gpus_per_worker: 1, workers_per_gpu: 1 }
    }

    #[test]
    fn it_finds_a_packing_that_the_first_fit_misses_and_refuses_one_that_only_the_sum_allows() {
        let fit = |sizes: &[u64]| can_fit(&sizes.iter().map(|it| copies(1, *it)).collect::<Vec<_>>(), vec![80, 80]);
        assert_eq!(fit(&[40, 32, 24, 24, 24, 16]), Some(true));
        assert_eq!(fit(&[50, 50, 50]), Some(false));
    }

    #[test]
    fn copies_keep_to_their_gpus_and_to_workers_per_gpu() {
        assert_eq!(can_fit(&[copies(3, 1)], vec![80, 80]), Some(false));
        assert_eq!(can_fit(&[Copies { workers_per_gpu: 2, ..copies(3, 1) }], vec![80, 80]), Some(true));
        let (wide, on_one) =
            (Copies { gpus_per_worker: 2, ..copies(1, 50) }, Copies { gpus: vec![0], ..copies(1, 40) });
        assert_eq!(can_fit(&[wide, on_one], vec![80, 100]), Some(false));
    }
}
