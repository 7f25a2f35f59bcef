//! `recover`: shows how a recovery stands, and ends it.

use std::collections::BTreeSet;

use sealbus_authority::{Node, RecoveryStatus, State};
use sealbus_model::View;
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_server::authority::Authority;
use serde_json::{Value, json};

use crate::commands::shared::effect::await_effect;
use crate::failure::Failure;
use crate::report;
use crate::report::{or_dash, table, when};

pub(crate) async fn run(home: &Home, confirm: bool, as_json: bool) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let mut state = authority.state().await?;
    let is_confirmed = confirm && state.is_recovering();
    if is_confirmed {
        let committed = authority.change(|draft| draft.confirm_recovery()).await??;
        await_effect(&authority, &committed).await?;
        state = committed.before;
    }
    let Some(recovery) = state.recovery() else {
        let text = format!("{} is not in recovery\n", state.domain());
        return report::print(as_json, &json!({ "recovering": false, "confirmed": false }), &text);
    };
    let (access, rows) = describe_access(&state);
    let json = json!({
        "recovering": !is_confirmed,
        "confirmed": is_confirmed,
        "cause": if recovery.is_restore { "restore" } else { "rollback" },
        "began_at": recovery.began_at.to_string(),
        "keys_as_of": recovery.copy_made_at.map(|time| time.to_string()),
        "heard_from": names(&recovery.heard_from),
        "not_heard_from": names(&recovery.not_heard_from),
        "access": access,
    });
    let heading = if is_confirmed { "HAS ACCESS" } else { "WOULD HAVE ACCESS" };
    let next = match (is_confirmed, authority.is_serving().await?) {
        (true, _) => "The recovery is confirmed, and every stream has new keys. Make a new backup.",
        (false, true) => {
            "Revoke whoever should have no access, and then run `sealbus recover --confirm`.\n\
             A node that has not been heard from may know of more revocations. They apply whenever it connects."
        }
        (false, false) => "Start `sealbus serve` first, so that nodes can bring back what was revoked.",
    };
    let text = format!("{}\n{}\n{next}\n", describe(&recovery), table([heading, "MAY", "STREAM", "LIMITED TO"], rows));
    report::print(as_json, &json, &text)
}

fn describe(recovery: &RecoveryStatus<'_>) -> String {
    let cause = if recovery.is_restore { "restored from a backup" } else { "found to be rolled back" };
    let keys = match recovery.copy_made_at {
        Some(time) => format!("brought back as of {}", when(time)),
        None => "no node has brought later ones; events under keys that are lost will stay closed".into(),
    };
    format!(
        "authority        {cause} at {}\nkeys and grants  {keys}\nheard from       {}\nnot heard from   {}\n",
        when(recovery.began_at),
        or_dash(names(&recovery.heard_from)),
        or_dash(names(&recovery.not_heard_from)),
    )
}

/// Each member's access to each stream, of this domain and of others.
fn describe_access(state: &State) -> (Vec<Value>, Vec<[String; 4]>) {
    let now = system_time();
    let mut rows = BTreeSet::new();
    for grant in state.grants(now).cloned().chain(state.subgrants(now)) {
        let stream = grant.stream.seen_from(state.domain());
        let row = |who: String| {
            [who, grant.action.to_string(), stream.clone(), View::new(vec![grant.scope.clone()]).to_string()]
        };
        let holders = state.everyone().filter(|member| member.holds(&grant));
        let mut holders: Vec<String> = holders.map(|member| member.name.seen_from(state.domain())).collect();
        if holders.is_empty() {
            holders.push(grant.who.seen_from(state.domain()));
        }
        rows.extend(holders.into_iter().map(row));
    }
    let json = |[member, action, stream, view]: &[String; 4]| json!({ "member": member, "action": action, "stream": stream, "view": view });
    (rows.iter().map(json).collect(), rows.into_iter().collect())
}

fn names<'a>(nodes: &[&'a Node]) -> BTreeSet<&'a str> {
    nodes.iter().map(|node| node.name.local()).collect()
}
