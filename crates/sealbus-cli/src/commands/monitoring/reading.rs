//! One look at a server, in the text format of Prometheus.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use sealbus_model::Time;
use sealbus_node::Totals;

type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
pub(super) struct Reading {
    /// Why it cannot serve.
    pub(super) problems: Vec<String>,
    /// By name: its help and type, and its samples.
    families: BTreeMap<String, (&'static str, &'static str, Vec<String>)>,
}

impl Reading {
    pub(super) fn gauge(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: impl Display) {
        self.add(name.into(), help, "gauge", labels, value);
    }

    pub(super) fn counter(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: u64) {
        self.add(format!("{name}_total"), help, "counter", labels, value);
    }

    pub(super) fn time(&mut self, name: &str, help: &'static str, labels: Labels<'_>, time: Time) {
        self.gauge(&format!("{name}_timestamp_seconds"), help, labels, time.unix_nanos() / 1_000_000_000);
    }

    /// `scope` keeps a gateway's own figures from being added to its authority's, which include them.
    pub(super) fn traffic(&mut self, scope: &str, stream: &str, totals: Totals) {
        let labels = &[("stream", stream)];
        self.counter(&format!("{scope}_published_events"), "Events that were published.", labels, totals.published);
        self.counter(&format!("{scope}_delivered_events"), "Deliveries to subscribers.", labels, totals.delivered);
        self.counter(&format!("{scope}_loss_notices"), "Notices of a gap, or of tampering.", labels, totals.losses);
        if let Some(latency) = totals.latency {
            let help = "From sealing to arrival, at the slowest subscriber.";
            self.gauge(&format!("{scope}_latency_seconds"), help, labels, latency.as_secs_f64());
        }
    }

    fn add(&mut self, name: String, help: &'static str, kind: &'static str, labels: Labels<'_>, value: impl Display) {
        let escape = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<String> = labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escape(text))).collect();
        let sample = if labels.is_empty() { format!(" {value}") } else { format!("{{{}}} {value}", labels.join(",")) };
        self.families.entry(name).or_insert((help, kind, Vec::new())).2.push(sample);
    }
}

impl Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, (help, kind, samples)) in &self.families {
            writeln!(f, "# HELP sealbus_{name} {help}\n# TYPE sealbus_{name} {kind}")?;
            samples.iter().try_for_each(|sample| writeln!(f, "sealbus_{name}{sample}"))?;
        }
        Ok(())
    }
}
