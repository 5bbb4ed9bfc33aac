//! Whether the instance, or one upstream, should be sent traffic.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Instance,
    Upstream(usize),
}

#[derive(Debug)]
pub struct Readiness {
    ready_workers: Vec<usize>,
    instance: bool,
    shutting_down: bool,
}

impl Readiness {
    pub fn new(upstreams: usize) -> Self {
        Self { ready_workers: vec![0; upstreams], instance: false, shutting_down: false }
    }

    /// Turning ready takes every upstream, but staying so takes one: a single sick model must not
    /// take the healthy ones out of a Service.
    pub fn set_ready_workers(&mut self, upstream: usize, count: usize) {
        self.ready_workers[upstream] = count;
        let serving = self.ready_workers.iter().filter(|count| **count > 0).count();
        self.instance = serving == self.ready_workers.len() || (self.instance && serving > 0);
    }

    pub fn begin_shutdown(&mut self) {
        self.shutting_down = true;
    }

    pub fn has_ready_worker(&self, upstream: usize) -> bool {
        self.ready_workers[upstream] > 0
    }

    pub fn check(&self, subject: Subject) -> Result<(), &'static str> {
        match subject {
            _ if self.shutting_down => Err("shutting down"),
            Subject::Instance if !self.instance => Err("not every upstream has a ready worker"),
            Subject::Upstream(upstream) if !self.has_ready_worker(upstream) => Err("it has no ready worker"),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_turns_ready_with_every_upstream_and_stays_so_with_any() {
        let mut readiness = Readiness::new(2);
        for (upstream, count, expected) in [(0, 1, false), (1, 2, true), (0, 0, true), (1, 0, false), (1, 1, false)] {
            readiness.set_ready_workers(upstream, count);
            assert_eq!(readiness.check(Subject::Instance).is_ok(), expected);
        }
        assert!(readiness.check(Subject::Upstream(1)).is_ok() && readiness.check(Subject::Upstream(0)).is_err());
        readiness.begin_shutdown();
        assert_eq!(readiness.check(Subject::Upstream(1)), Err("shutting down"));
    }
}
