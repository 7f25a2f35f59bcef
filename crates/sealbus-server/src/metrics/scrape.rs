//! The metrics and the readiness of a server at one moment.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use sealbus_model::Time;
use sealbus_node::Totals;

/// The name and the value of each of a sample's labels.
type Labels<'a> = &'a [(&'static str, &'a str)];

/// The samples that are gathered for one scrape.
///
/// Every scrape starts empty, so a stream or a relay that has gone leaves no series behind.
#[derive(Debug, Default)]
pub(super) struct Scrape {
    /// The reasons why the server is not ready.
    pub(super) problems: Vec<String>,
    /// By name, without the prefix `sealbus_` and a counter's suffix `_total`.
    families: BTreeMap<String, MetricFamily>,
}

/// The samples of one metric.
#[derive(Debug)]
struct MetricFamily {
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Vec<(&'static str, String)>, SampleValue)>,
}

/// A sample's value. All but `Counter` are gauges.
#[derive(Debug)]
enum SampleValue {
    Counter(u64),
    Gauge(u64),
    UnixSeconds(i64),
    Seconds(f64),
}

impl Scrape {
    pub(super) fn counter(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: u64) {
        self.add(name, help, labels, SampleValue::Counter(value));
    }

    pub(super) fn gauge(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: u64) {
        self.add(name, help, labels, SampleValue::Gauge(value));
    }

    /// Adds the gauge `NAME_seconds`.
    pub(super) fn seconds(&mut self, name: &str, help: &'static str, labels: Labels<'_>, seconds: f64) {
        self.add(&format!("{name}_seconds"), help, labels, SampleValue::Seconds(seconds));
    }

    /// Adds the gauge `NAME_timestamp_seconds`.
    pub(super) fn time(&mut self, name: &str, help: &'static str, labels: Labels<'_>, time: Time) {
        let seconds = SampleValue::UnixSeconds(time.unix_nanos() / 1_000_000_000);
        self.add(&format!("{name}_timestamp_seconds"), help, labels, seconds);
    }

    /// Adds a stream's traffic, under names that begin with `scope`. A gateway has a scope of its own, so that its
    /// figures are not summed with its authority's, which include them.
    pub(super) fn traffic(&mut self, scope: &str, stream: &str, totals: Totals) {
        let labels = &[("stream", stream)];
        self.counter(&format!("{scope}_published_events"), "Events that were published.", labels, totals.published);
        self.counter(&format!("{scope}_delivered_events"), "Deliveries to subscribers.", labels, totals.delivered);
        self.counter(&format!("{scope}_loss_notices"), "Notices of a gap, or of tampering.", labels, totals.losses);
        if let Some(latency) = totals.latency {
            let help = "From sealing to arrival, at the slowest subscriber.";
            self.seconds(&format!("{scope}_latency"), help, labels, latency.as_secs_f64());
        }
    }

    /// The samples in version 0.0.4 of Prometheus's text format.
    pub(super) fn into_text(self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("sealbus"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).expect("writing to a string does not fail");
        text
    }

    fn add(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: SampleValue) {
        let kind = if matches!(value, SampleValue::Counter(_)) { MetricType::Counter } else { MetricType::Gauge };
        let family = self.families.entry(name.into()).or_insert(MetricFamily { help, kind, samples: Vec::new() });
        family.samples.push((labels.iter().map(|&(label, text)| (label, text.into())).collect(), value));
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, MetricFamily { help, kind, samples }) in &self.families {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(labels)?;
                match value {
                    SampleValue::Counter(count) => sample.encode_counter::<NoLabelSet, _, f64>(count, None),
                    SampleValue::Gauge(value) => sample.encode_gauge(value),
                    SampleValue::UnixSeconds(seconds) => sample.encode_gauge(seconds),
                    SampleValue::Seconds(seconds) => sample.encode_gauge(seconds),
                }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_help_are_exact_and_a_label_cannot_forge_a_sample() {
        let mut scrape = Scrape::default();
        scrape.counter("sent", "Bytes sent.", &[("to", "a\"} 1\nforged \\ü")], u64::MAX);
        scrape.gauge("ready", "Whether it is.", &[], 1);
        let expected = [
            "# HELP sealbus_ready Whether it is.",
            "# TYPE sealbus_ready gauge",
            "sealbus_ready 1",
            "# HELP sealbus_sent_total Bytes sent.",
            "# TYPE sealbus_sent_total counter",
            r#"sealbus_sent_total{to="a\"} 1\nforged \\ü"} 18446744073709551615"#,
        ];
        assert_eq!(scrape.into_text(), expected.join("\n") + "\n");
    }
}
