//! `drain`: hands all that one relay does to another.

use sealbus_authority::Node;
use sealbus_model::NodeName;
use sealbus_server::authority::Authority;

use crate::args::Drain;
use crate::commands::shared::effect::await_effect;
use crate::commands::shared::moves::{await_moves, check_targets};
use crate::failure::Failure;
use crate::report::or_dash;

pub(crate) async fn run(authority: &Authority, drain: Drain) -> Result<(), Failure> {
    let domain = authority.state().await?.domain().clone();
    let relay = NodeName::parse_in(&drain.relay, &domain)?;
    let to = drain.to.map(|name| NodeName::parse_in(&name, &domain)).transpose()?;
    check_targets(authority, |draft| draft.drain(&relay, to.as_ref()), "start it, or name a relay that runs with --to")
        .await?;
    let committed = authority.change(|draft| draft.drain(&relay, to.as_ref())).await??;
    let (old, id) = (relay.local(), committed.after.node_named(&relay).map(|node| node.id));
    say!("{} takes over the attachments, links and logs of {old}", committed.outcome.local());
    await_effect(authority, &committed).await?;
    await_moves(authority, |_, from| Some(from) == id).await?;

    let state = authority.state().await?;
    let foreign = id.into_iter().flat_map(|id| state.foreign_logs_at(id)).map(|stream| stream.name.to_string());
    match or_dash(foreign).as_str() {
        "-" if id.and_then(|id| state.node(id)).is_some_and(Node::is_built_in_relay) => {
            say!("drained {old}; turn it off with: sealbus serve --no-relay")
        }
        "-" => say!("drained {old}; stop it, and then run: sealbus revoke {old}"),
        streams => say!(
            "note: {old} still has the logs of {streams}, which move once their own authority has heard; keep it until \
             `sealbus status` no longer shows a log there"
        ),
    }
    Ok(())
}
