//! Reading the names of nodes, roles and attributes as commands take them.

use std::collections::BTreeSet;

use sealbus_authority::{Node, PolicyError, State};
use sealbus_model::{Attributes, Domain, NameError, NodeName, RoleName};

use crate::failure::{Exit, Failure};

/// The fewest digits by which a node can be named.
const SHORTEST_ID: usize = 8;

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

/// The nodes that have a home and a management link, less a built-in relay that is turned off.
pub(crate) fn running_nodes(state: &State) -> impl Iterator<Item = &Node> {
    state.linked_nodes().filter(|node| node.is_home() && (state.settings().has_relay || !node.is_built_in_relay()))
}

/// Reads the names of roles, with or without `role:`.
pub(crate) fn role_names<'a>(
    texts: impl IntoIterator<Item = &'a String>,
    home: &Domain,
) -> Result<BTreeSet<RoleName>, NameError> {
    texts.into_iter().map(|text| RoleName::parse_in(text.strip_prefix("role:").unwrap_or(text), home)).collect()
}

/// The values of `--attr`. A key that is given twice is refused.
pub(crate) fn attributes(given: &[(String, String)]) -> Result<Attributes, Failure> {
    let mut all = Attributes::new();
    match given.iter().find(|(key, value)| all.insert(key.clone(), value.clone()).is_some()) {
        Some((key, _)) => Err(Failure::new(Exit::BadInput, format!("--attr gives {key} twice, and it has one value"))),
        None => Ok(all),
    }
}

/// The node of `name` whose id begins with `text`. For a node in memory, that is its reusable invite.
pub(crate) fn node_by_id<'a>(state: &'a State, name: &NodeName, text: &str) -> Result<&'a Node, Failure> {
    let text = text.to_ascii_lowercase();
    let invite = text.parse().ok().and_then(|id| state.instance(id)).map(|signer| signer.node);
    let is_meant = |node: &&Node| Some(node.id) == invite || node.id.to_string().starts_with(&text);
    let found: Vec<&Node> = state.nodes_named(name).filter(is_meant).collect();
    let cause = match found[..] {
        _ if state.node_named(name).is_none() => return Err(PolicyError::NoSuchMember(name.clone()).into()),
        [node] if text.len() >= SHORTEST_ID => return Ok(node),
        [] => format!("{} has no node {text} that is not revoked", name.local()),
        _ => format!("{text} is too short for a node's id, of which at least {SHORTEST_ID} digits are needed"),
    };
    Err(Failure::new(Exit::BadInput, cause).help(format!("`sealbus member show {}` lists the ids", name.local())))
}

/// The nodes that `rekey` or `pad` is for: one, all the homes of a name, or for `*` every home.
pub(crate) fn homes<'a>(state: &'a State, name: &str, id: Option<&str>) -> Result<Vec<&'a Node>, Failure> {
    match (name, id) {
        ("*", None) => Ok(running_nodes(state).collect()),
        (name, Some(id)) => Ok(vec![node_by_id(state, &local_name(state, name)?, id)?]),
        (name, None) => {
            let name = local_name(state, name)?;
            let any = state.node_named(&name).ok_or_else(|| PolicyError::NoSuchMember(name.clone()))?;
            let homes: Vec<&Node> = state.nodes_named(&name).filter(|node| node.is_home()).collect();
            // The authority says why a name with no home has nothing to replace.
            Ok(if homes.is_empty() { vec![any] } else { homes })
        }
    }
}

/// A node's name, with the start of its id if its member has had others.
pub(crate) fn label(node: &Node) -> String {
    let name = node.name.local();
    if node.has_had_siblings() { format!("{name} ({:.8})", node.id) } else { name.into() }
}
