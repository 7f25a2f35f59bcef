//! Reading the names of nodes as commands take them.

use sealbus_authority::{Node, State};
use sealbus_model::{Domain, NameError, NodeName};

/// Reads the name of a node. A child authority may be called by its own name, or by its domain's.
pub(crate) fn local_name(state: &State, text: &str) -> Result<NodeName, NameError> {
    let name = NodeName::parse_in(text, state.domain())?;
    let by_domain =
        state.partners().find(|partner| partner.domain.to_string() == text && state.node_named(&name).is_none());
    Ok(by_domain.map_or(name, |partner| partner.name.clone()))
}

/// Reads the names of relays, each text being one name or several with commas between them.
pub(crate) fn relay_names(texts: &[String], home: &Domain) -> Result<Vec<NodeName>, NameError> {
    texts.iter().flat_map(|text| text.split(',')).map(|text| NodeName::parse_in(text, home)).collect()
}

/// The nodes that have a management link, less a built-in relay that is turned off.
pub(crate) fn running_nodes(state: &State) -> impl Iterator<Item = &Node> {
    state.linked_nodes().filter(|node| state.settings().has_relay || !node.is_built_in_relay())
}
