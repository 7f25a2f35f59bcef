//! Brokers and their attestations.

use sealbus_authority::{Node, State};
use sealbus_net::system_time;
use sealbus_proto::wire::attest::Platform;
use serde_json::{Value, json};

use crate::report::{or_dash, table, when};

pub(crate) fn describe_brokers(state: &State) -> (Value, String) {
    let mut brokers: Vec<&Node> = state.brokers().collect();
    brokers.sort_by_key(|node| &node.name);
    let describe = |node: &Node| {
        let known = state.attestation(node.id).cloned().unwrap_or_default();
        let measurement = known.pass.as_ref().and_then(|pass| Some(pass.measured.as_ref()?.measurement.to_string()));
        let until = state.attested(node.id).map(|(_, until)| until).filter(|until| system_time() < *until);
        let json = json!({
            "name": node.name.local(), "platform": known.platform.map(|platform| platform.to_string()),
            "attested": until.is_some(), "until": until.map(|until| until.to_string()), "measurement": measurement,
            "failure": known.failure,
        });
        let note = match known.platform {
            Some(Platform::Simulated) => Some("simulated, so its host can read everything".to_owned()),
            _ => None,
        };
        let measurement = or_dash(measurement.map(|text| format!("{text:.16}")));
        let until = until.map_or("not attested".into(), when);
        (
            [
                node.name.local().into(),
                or_dash(known.platform.map(Platform::marking)),
                until,
                measurement,
                or_dash(known.failure.or(note)),
            ],
            json,
        )
    };
    let (rows, json): (Vec<_>, Vec<_>) = brokers.into_iter().map(describe).unzip();
    (json.into(), table(["BROKER", "PLATFORM", "ATTESTED UNTIL", "MEASUREMENT", "NOTE"], rows))
}
