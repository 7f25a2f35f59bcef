//! The pads of nodes' links to the authority.

use sealbus_authority::{LinkSummary, Node};
use sealbus_model::NodeName;
use serde_json::{Value, json};

pub(crate) fn warn_if_low(name: &NodeName, link: &LinkSummary) {
    if link.is_low {
        let (name, left) = (name.local(), link.switches_left);
        say!(
            "warning: the pad of {name} is running out (switches left: {left}); its next switch refills it, and \
             so does `sealbus pad refill {name}`"
        );
    }
}

pub(crate) fn link_json(link: &LinkSummary) -> Value {
    json!({
        "generation": link.generation, "switches_left": link.switches_left, "low": link.is_low,
        "module": link.keys.module.to_string(),
    })
}

pub(crate) fn to_json(node: &Node) -> Value {
    let mut json = link_json(&node.link);
    json["name"] = node.name.local().into();
    json["id"] = node.id.to_string().into();
    json["refilling"] = node.link.is_refilling.into();
    json["switching_to"] = (!node.link.is_settled).then(|| node.link.intended_module.to_string()).into();
    json
}
