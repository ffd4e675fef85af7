//! What has happened since the start, counted for `/metrics`. No label's value is a tenant's or a guest's choice.

use embercell_types::egress::ledger::{Ledger, Reason};
use embercell_types::record::{State, Task};
use embercell_types::sandbox::SandboxState;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

pub(crate) type Labels = Vec<(&'static str, String)>;

/// From a warm claim to a long task.
const BUCKETS_SECONDS: [f64; 18] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0,
    3600.0,
];

pub struct Metrics {
    attempts: Family<Labels, Counter>,
    phases: Family<Labels, Histogram, fn() -> Histogram>,
    sandboxes: Family<Labels, Counter>,
    denials: Family<Labels, Counter>,
    responses: Family<Labels, Counter>,
    problems: Family<Labels, Counter>,
    pub(crate) gateway_deaths: Counter,
}

pub(crate) fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

impl Default for Metrics {
    fn default() -> Self {
        let (attempts, sandboxes, denials, responses, problems, gateway_deaths) = Default::default();
        let phases = Family::new_with_constructor((|| Histogram::new(BUCKETS_SECONDS)) as fn() -> Histogram);
        let metrics = Self { attempts, phases, sandboxes, denials, responses, problems, gateway_deaths };
        // Prometheus sees no increase in a series that begins at one, and the example alerts need these.
        for (family, labels) in [
            (&metrics.attempts, label("state", State::Error)),
            (&metrics.sandboxes, label("state", SandboxState::Error)),
            (&metrics.responses, label("status", 500)),
            (&metrics.denials, label("reason", Reason::MetadataAddress)),
            (&metrics.denials, label("reason", Reason::HostAddress)),
            (&metrics.denials, label("reason", Reason::SpoofedSource)),
        ] {
            family.get_or_create_owned(&labels);
        }
        metrics
    }
}

impl Metrics {
    pub(crate) fn note_attempt(&self, Task { state, timings, isolation, .. }: &Task) {
        self.attempts.get_or_create(&label("state", state)).inc();
        let Some(start) = isolation.start else { return };
        for (phase, milliseconds) in
            [("queued", timings.queued_ms), ("start", timings.start_ms), ("run", timings.run_ms)]
        {
            let labels = [label("phase", phase), label("runtime", isolation.runtime), label("start", start)];
            if let Some(milliseconds) = milliseconds {
                self.phases.get_or_create(&labels.concat()).observe(milliseconds / 1000.0);
            }
        }
    }

    pub(crate) fn note_sandbox_end(&self, state: SandboxState) {
        self.sandboxes.get_or_create(&label("state", state)).inc();
    }

    /// The reasons come from the gateway, which a guest may have taken over.
    pub(crate) fn note_denials(&self, ledger: &Ledger) {
        for row in &ledger.denied {
            let is_known = serde_json::from_value::<Reason>(row.reason.as_str().into()).is_ok();
            let reason = if is_known { &row.reason } else { "other" };
            self.denials.get_or_create(&label("reason", reason)).inc_by(row.count);
        }
    }

    /// `problem` is the code, if it was an error.
    pub fn note_response(&self, status: u16, problem: Option<&'static str>) {
        self.responses.get_or_create(&label("status", status)).inc();
        if let Some(code) = problem {
            self.problems.get_or_create(&label("code", code)).inc();
        }
    }

    pub(crate) fn register_in(&self, registry: &mut Registry) {
        for (name, help, family) in [
            ("task_attempts", "Attempts of tasks that have ended", &self.attempts),
            ("sandboxes_ended", "Long-lived sandboxes that have ended", &self.sandboxes),
            ("egress_denials", "Connections, lookups and packets that were denied", &self.denials),
            ("http_responses", "Answers of the API", &self.responses),
            ("http_problems", "Errors that the API answered with", &self.problems),
        ] {
            registry.register(name, help, family.clone());
        }
        registry.register("task_phase_seconds", "How long each phase of a task took", self.phases.clone());
        registry.register("gateway_deaths", "Egress gateways that died", self.gateway_deaths.clone());
    }
}

#[cfg(test)]
mod tests {
    use embercell_types::egress::ledger::Denied;

    use super::*;

    #[test]
    fn a_gateway_cannot_make_up_labels() {
        let row = |reason: &str, count| Denied { reason: reason.into(), count, ..Denied::default() };
        let (metrics, denied) =
            (Metrics::default(), vec![row("not_requested", 2), row("a\"}", 3), row("b", 4)]);
        metrics.note_denials(&Ledger { denied, ..Ledger::default() });
        let count = |reason| metrics.denials.get(&label("reason", reason)).map(|counter| counter.get());
        assert_eq!(["not_requested", "other", "b"].map(count), [Some(2), Some(7), None]);
    }
}
