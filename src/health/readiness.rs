//! Decides whether the instance, or one upstream, is ready for traffic.

use std::collections::{BTreeMap, BTreeSet};

/// A health check names an upstream. The empty name means the whole instance.
#[derive(Debug, Default)]
pub struct Readiness {
    /// Whether each upstream has a worker that is ready or busy.
    upstreams: BTreeMap<String, bool>,
    /// Those with `match: none`. The whole instance does not depend on them.
    pub fallbacks: BTreeSet<String>,
    pub has_been_ready: bool,
    shutting_down: bool,
}

impl Readiness {
    /// The instance becomes ready when every upstream is ready, and from then on any upstream is enough.
    /// One broken model must not remove the healthy models from a Kubernetes Service.
    pub fn set(&mut self, upstreams: BTreeMap<String, bool>) {
        self.upstreams = upstreams;
        self.has_been_ready |= !self.upstreams.is_empty() && self.own().all(|is_ready| is_ready);
    }

    fn own(&self) -> impl Iterator<Item = bool> {
        self.upstreams().filter(|(name, _)| !self.fallbacks.contains(*name)).map(|(_, is_ready)| is_ready)
    }

    pub fn begin_shutdown(&mut self) {
        self.shutting_down = true;
    }

    pub fn is_ready(&self) -> bool {
        self.check("").is_ok()
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shutting_down
    }

    pub fn upstreams(&self) -> impl Iterator<Item = (&str, bool)> {
        self.upstreams.iter().map(|(name, is_ready)| (name.as_str(), *is_ready))
    }

    pub fn knows(&self, name: &str) -> bool {
        name.is_empty() || self.upstreams.contains_key(name)
    }

    pub fn check(&self, name: &str) -> Result<(), &'static str> {
        match name {
            _ if self.shutting_down => Err("shutting down"),
            "" if !self.has_been_ready => Err("not every upstream has a ready worker"),
            "" if self.own().any(|is_ready| is_ready) => Ok(()),
            "" if self.fallbacks.is_empty() => Err("no upstream has a ready worker"),
            "" => Err("no upstream has a ready worker, and a fallback does not count"),
            _ => (self.upstreams.get(name) == Some(&true)).then_some(()).ok_or("it has no ready worker"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_turns_ready_with_every_upstream_and_stays_so_with_any() {
        let mut readiness = Readiness::default();
        let steps =
            [(true, false, false), (true, true, true), (false, true, true), (false, false, false), (false, true, true)];
        for (a, b, expected) in steps {
            readiness.set([("a".to_owned(), a), ("b".to_owned(), b)].into());
            assert_eq!(readiness.check("").is_ok(), expected);
        }
        assert!(readiness.check("b").is_ok() && readiness.check("a").is_err());
        readiness.begin_shutdown();
        assert_eq!(readiness.check("b"), Err("shutting down"));
    }
}
