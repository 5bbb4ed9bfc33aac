//! Holds all the evidence about one run of a worker, and gives the one verdict that everything else reads.

use super::Symptom;
use super::hang::{FROZEN_AFTER, Freeze, QUIET_AFTER, Silence};
use super::outlier::{Finding, Standing};

/// One failed probe may be only a passing problem.
const FAILED_PROBES_UNTIL_UNHEALTHY: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observation {
    ProbePassed,
    ProbeFailed,
    /// A request or a probe could not connect.
    Unreachable,
    /// What the hang detector says while a probe is unanswered.
    Silence(Silence),
    /// What the outlier detector says. `None` means that the worker's requests succeed again.
    Requests(Option<Finding>),
    DeepProbeFailed(DeepProbeFailure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeepProbeFailure {
    Status(u16),
    NoAnswer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// No probe has passed yet.
    Unproved,
    Ready,
    /// It refuses requests, or lets them time out, while it has other work.
    Full,
    /// It has failed requests, but the requests may be at fault.
    Suspect,
    /// Its probe is unanswered, but it has requests.
    Busy,
    /// Its probe is unanswered, and no request explains that.
    Silent,
    /// Its probe fails.
    Unhealthy,
    Failing,
    Hung,
    Frozen,
}

/// Which new requests a worker gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intake {
    All,
    /// Only trials, on the routes that went wrong.
    Trials,
    /// Only requests that no peer can take.
    LastResort,
    Nothing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Availability {
    has_passed: bool,
    failed_probes: u32,
    is_unreachable: bool,
    silence: Silence,
    finding: Option<Finding>,
    deep_probe: Option<DeepProbeFailure>,
}

impl Verdict {
    pub fn intake(self) -> Intake {
        match self {
            Self::Ready => Intake::All,
            Self::Full | Self::Suspect => Intake::Trials,
            Self::Busy => Intake::LastResort,
            Self::Unproved | Self::Silent | Self::Unhealthy | Self::Failing | Self::Hung | Self::Frozen => {
                Intake::Nothing
            }
        }
    }

    /// Whether the worker must be replaced although its probe may pass.
    pub fn is_ejected(self) -> bool {
        matches!(self, Self::Failing | Self::Hung)
    }

    /// Whether a call to the worker can expect a prompt answer, even if that answer is an error.
    pub fn is_responsive(self) -> bool {
        !matches!(self, Self::Busy | Self::Silent | Self::Frozen)
    }
}

impl Availability {
    /// An ejection is final: no later observation of the same run takes it back.
    pub fn observe(&mut self, observation: Observation) {
        match observation {
            _ if self.verdict().is_ejected() => {}
            Observation::ProbePassed => {
                *self = Self { has_passed: true, finding: self.finding, ..Self::default() };
            }
            Observation::ProbeFailed => {
                // A worker that was out for its silence must not come back with a probe that fails.
                let least = if self.verdict().intake() == Intake::Nothing { FAILED_PROBES_UNTIL_UNHEALTHY } else { 0 };
                (self.failed_probes, self.silence) = (self.failed_probes.saturating_add(1).max(least), Silence::Brief);
            }
            Observation::Unreachable => self.is_unreachable = true,
            // A worker that is still loading may be silent for any time. `start_timeout` limits that.
            _ if !self.has_passed => {}
            Observation::Silence(silence) => self.silence = silence,
            Observation::Requests(finding) => self.finding = finding,
            Observation::DeepProbeFailed(failure) => self.deep_probe = Some(failure),
        }
    }

    pub fn verdict(&self) -> Verdict {
        match (self.finding, self.silence) {
            _ if !self.has_passed => Verdict::Unproved,
            _ if self.deep_probe.is_some() => Verdict::Hung,
            (Some(Finding { standing: Standing::Outlier, symptom: Symptom::Timeout, .. }), _) => Verdict::Hung,
            (Some(Finding { standing: Standing::Outlier, .. }), _) => Verdict::Failing,
            (_, Silence::Frozen(_)) => Verdict::Frozen,
            (_, Silence::Unexplained) => Verdict::Silent,
            _ if self.is_unreachable || self.failed_probes >= FAILED_PROBES_UNTIL_UNHEALTHY => Verdict::Unhealthy,
            (_, Silence::Busy) => Verdict::Busy,
            (Some(Finding { standing: Standing::Full, .. }), _) => Verdict::Full,
            (Some(_), _) => Verdict::Suspect,
            (None, _) => Verdict::Ready,
        }
    }

    /// Whether a probe has failed since the last probe that passed.
    pub fn has_a_failed_probe(&self) -> bool {
        self.failed_probes > 0
    }

    /// Whether the worker has sent nothing for a long time. Only the hang detector can then tell when to give up.
    pub fn is_silent(&self) -> bool {
        self.silence != Silence::Brief
    }

    /// Gives the evidence for the verdict, as a phrase with the worker as its subject. `None` if all is well.
    pub fn reason(&self) -> Option<String> {
        let silence = format!("has sent nothing for over {}s, not even to its probe", QUIET_AFTER.as_secs());
        Some(match (self.verdict(), self.deep_probe) {
            (Verdict::Ready, _) => return None,
            (_, Some(DeepProbeFailure::Status(status))) => {
                format!("is hung: its requests have stalled, and its deep_probe answered {status}")
            }
            (_, Some(DeepProbeFailure::NoAnswer)) => {
                "is hung: its requests have stalled, and its deep_probe got no answer".to_owned()
            }
            (Verdict::Unproved, _) => "has not passed its probe yet".to_owned(),
            (Verdict::Busy, _) => format!("is busy: it {silence}, but has had requests in that time"),
            (Verdict::Silent, _) => format!("{silence}, and has no request to explain that"),
            (Verdict::Frozen, _) => {
                let sign = match self.silence {
                    Silence::Frozen(Freeze::Suspended) => "its process is suspended".to_owned(),
                    Silence::Frozen(Freeze::NoSignOfLife) => {
                        format!("after {}s it shows no CPU or GPU work on a request", FROZEN_AFTER.as_secs())
                    }
                    _ => "that has lasted longer than a request may; see drain_timeout".to_owned(),
                };
                format!("is frozen: it answers neither its probe nor a request, and {sign}")
            }
            (Verdict::Unhealthy, _) if self.failed_probes == 0 => "took no connection".to_owned(),
            (Verdict::Unhealthy, _) => "fails its probe".to_owned(),
            (Verdict::Full, _) => format!("is full: {}, while it had other work", self.finding?),
            (Verdict::Suspect, _) => format!("is on trial: {}", self.finding?),
            (Verdict::Failing, _) => format!("fails its requests while its peers succeed: {}", self.finding?),
            (Verdict::Hung, _) => format!("is hung, while its peers finish their requests: {}", self.finding?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::failure::GrpcStatus;
    use Observation::{ProbeFailed, ProbePassed, Unreachable};

    fn requests(standing: Standing, symptom: Symptom) -> Observation {
        Observation::Requests(Some(Finding { standing, symptom, count: 9, is_on_one_route: false }))
    }

    #[test]
    fn each_kind_of_evidence_gives_its_verdict_and_a_passed_probe_clears_only_what_a_probe_can_show() {
        let deep = Observation::DeepProbeFailed(DeepProbeFailure::Status(503));
        for (evidence, verdict, phrase, after_a_probe) in [
            (vec![ProbeFailed; 3], Verdict::Unhealthy, "fails its probe", Verdict::Ready),
            (
                vec![Observation::Silence(Silence::Unexplained), ProbeFailed],
                Verdict::Unhealthy,
                "fails",
                Verdict::Ready,
            ),
            (vec![Unreachable], Verdict::Unhealthy, "no connection", Verdict::Ready),
            (vec![Observation::Silence(Silence::Busy)], Verdict::Busy, "busy", Verdict::Ready),
            (vec![Observation::Silence(Silence::Unexplained)], Verdict::Silent, "nothing", Verdict::Ready),
            (vec![Observation::Silence(Silence::Frozen(Freeze::Suspended))], Verdict::Frozen, "frozen", Verdict::Ready),
            (vec![requests(Standing::Full, Symptom::Http(429))], Verdict::Full, "HTTP 429", Verdict::Full),
            (
                vec![requests(Standing::Suspect, Symptom::Grpc(GrpcStatus::Internal))],
                Verdict::Suspect,
                "gRPC INTERNAL",
                Verdict::Suspect,
            ),
            (vec![requests(Standing::Outlier, Symptom::ErrorEvent)], Verdict::Failing, "event", Verdict::Failing),
            (vec![requests(Standing::Outlier, Symptom::Timeout)], Verdict::Hung, "timeout", Verdict::Hung),
            (vec![deep, Observation::Requests(None)], Verdict::Hung, "deep_probe answered 503", Verdict::Hung),
        ] {
            let mut availability = Availability::default();
            evidence.iter().for_each(|observation| availability.observe(*observation));
            assert_eq!(availability.verdict(), Verdict::Unproved);
            availability.observe(ProbePassed);
            assert_eq!((availability.verdict(), availability.reason()), (Verdict::Ready, None));

            evidence.iter().for_each(|observation| availability.observe(*observation));
            assert_eq!(availability.verdict(), verdict);
            assert!(availability.reason().unwrap().contains(phrase), "{:?}", availability.reason());
            availability.observe(ProbePassed);
            assert_eq!(availability.verdict(), after_a_probe);
        }
    }
}
