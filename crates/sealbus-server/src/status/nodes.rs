//! Alarms, and the names of streams.

use sealbus_authority::State;
use sealbus_model::StreamId;
use serde_json::{Value, json};

/// The alarms that have not been cleared, oldest first.
pub fn alarms_json(state: &State) -> Value {
    let mut alarms: Vec<_> = state.alarms().collect();
    alarms.sort_by_key(|(_, alarm)| alarm.first_at);
    let json = alarms.iter().map(|(node, alarm)| {
        json!({
            "name": node.name.local(), "kind": alarm.cause.kind(), "message": alarm.cause.to_string(),
            "first": alarm.first_at.to_string(), "last": alarm.last_at.to_string(),
        })
    });
    json.collect()
}

/// The name of one of this domain's streams or of an imported one, or `?` if there is no such stream.
pub fn stream_name(state: &State, id: StreamId) -> String {
    let name = state.stream(id).map(|stream| &stream.name).or_else(|| Some(&state.imported(id)?.name));
    name.map_or("?".into(), |name| name.seen_from(state.domain()))
}
