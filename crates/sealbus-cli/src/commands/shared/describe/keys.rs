//! Nodes' own keys, and how far a replacement of them has come.

use sealbus_authority::Node;
use serde_json::{Value, json};

/// What `grant --pin` takes. A reusable invite has none, since its authority admits its nodes.
pub(crate) fn fingerprint(node: &Node) -> Option<String> {
    node.as_member().keys.filter(|_| node.is_home()).map(|keys| keys.fingerprint().to_string())
}

/// What a replacement of the node's keys is waiting for. `None` if there is none under way.
pub(crate) fn pending_step(node: &Node) -> Option<&'static str> {
    match &node.key_history {
        _ if node.revoked_at.is_some() => None,
        history if history.is_ordered() => Some("has yet to replace its keys, so its old ones are still valid"),
        history if history.awaits_use() => {
            Some("has yet to confirm its new keys, so its old certificate is still valid")
        }
        _ => None,
    }
}

pub(crate) fn to_json(node: &Node) -> Value {
    let replaced_at = node.key_history.replaced_at.map(|at| at.to_string());
    json!({ "replacing": pending_step(node).is_some(), "replaced": replaced_at })
}
