//! A weighted mean that is updated one sample at a time.

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Mean {
    pub value: f64,
    pub weight: f64,
}

impl Mean {
    pub fn add(&mut self, sample: f64, weight: f64) {
        self.weight += weight;
        self.value += (sample - self.value) * weight / self.weight;
    }

    /// Adds a sample. The result is a plain mean at first, and then a moving mean of about the last `memory` samples.
    pub fn follow(&mut self, sample: f64, memory: f64) {
        self.weight = self.weight.min(memory - 1.0);
        self.add(sample, 1.0);
    }

    /// Returns the mean as if `prior` had also been added, with this `weight`.
    pub fn drawn_to(mut self, prior: f64, weight: f64) -> f64 {
        self.add(prior, weight.max(f64::EPSILON));
        self.value
    }
}
