//! A weighted mean that is updated one sample at a time.

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mean {
    pub value: f64,
    pub weight: f64,
}

impl Mean {
    pub fn add(&mut self, sample: f64, weight: f64) {
        self.weight += weight;
        self.value += (sample - self.value) * weight / self.weight;
    }

    /// A plain mean at first, and then one of roughly the last `memory` samples.
    pub fn follow(&mut self, sample: f64, memory: f64) {
        self.weight = self.weight.min(memory - 1.0);
        self.add(sample, 1.0);
    }

    /// The mean, had there also been samples of `prior` worth `weight`.
    pub fn drawn_to(mut self, prior: f64, weight: f64) -> f64 {
        self.add(prior, weight.max(f64::EPSILON));
        self.value
    }
}
