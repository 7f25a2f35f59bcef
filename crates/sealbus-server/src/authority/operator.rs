//! Who gives the command that is running, for the audit log, and whether it still may.

use sealbus_authority::State;
use sealbus_model::SignerId;
use sealbus_proto::wire::management::RequestRefusal;

tokio::task_local! {
    /// Set while a request runs. `None` is one from the authority's own home.
    pub(super) static OPERATOR: Option<SignerId>;
}

/// The node whose command this task runs. `None` for the own work of a server, which `is_serving` says this process is.
pub(super) fn current(state: &State, is_serving: bool) -> Result<Option<SignerId>, RequestRefusal> {
    match OPERATOR.try_get() {
        Ok(Some(node)) => check(state, node).map(|()| Some(node)),
        Err(_) if is_serving => Ok(None),
        _ => Ok(state.admin().map(|admin| admin.id.into())),
    }
}

/// Refuses a node that may not give commands. None may in a recovery, which could have brought back one that was
/// revoked.
pub(super) fn check(state: &State, node: SignerId) -> Result<(), RequestRefusal> {
    match state.is_operator(node.node) {
        false => Err(RequestRefusal::NotOperator),
        true if state.is_recovering() => Err(RequestRefusal::Recovering),
        true => Ok(()),
    }
}
