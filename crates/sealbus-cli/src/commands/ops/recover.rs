//! `recover`: shows how a recovery stands, and ends it.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_authority::{Member, Node, RecoveryStatus, State};
use sealbus_model::{Grant, View};
use sealbus_net::{Backoff, system_time};
use sealbus_server::authority::Authority;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::commands::shared::effect::await_effect;
use crate::commands::shared::names::label;
use crate::failure::{Exit, Failure};
use crate::report;
use crate::report::{or_dash, table, when};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn run(authority: &Authority, confirm: bool, discard: bool, as_json: bool) -> Result<(), Failure> {
    let mut state = authority.state().await?;
    let is_confirmed = confirm && state.is_recovering();
    if is_confirmed {
        if !discard && authority.is_serving().await? {
            await_copy(authority).await?;
        } else if !discard {
            require_no_copy_is_lost(&state)?;
        }
        let committed = authority.change(|draft| draft.confirm_recovery()).await??;
        await_effect(authority, &committed).await?;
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
        "unknown": recovery.unknown_nodes,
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
    let peers = match state.partners().next() {
        Some(_) => {
            "Each member also has whatever another domain has granted to it, or to its roles, in the meantime.\n"
        }
        None => "",
    };
    let access = table([heading, "MAY", "STREAM", "LIMITED TO"], rows);
    let text = format!("{}\n{access}\n{peers}{next}\n", describe(&recovery));
    report::print(as_json, &json, &text)
}

/// Gives running relays and brokers the time to connect and to bring their copies, if none has yet.
async fn await_copy(authority: &Authority) -> Result<(), Failure> {
    let is_awaited = |state: &State| state.recovery().is_some_and(|one| one.unasked_copy_holders().next().is_some());
    let deadline = Instant::now() + 2 * Backoff::LONGEST_PAUSE;
    while is_awaited(&*authority.state().await?) && Instant::now() < deadline {
        sleep(POLL_INTERVAL).await;
    }
    // A copy follows its holder's head by one exchange.
    if authority.state().await?.recovery().is_some_and(|one| one.copy_made_at.is_none() && !one.heard_from.is_empty()) {
        sleep(2 * POLL_INTERVAL).await;
    }
    Ok(())
}

/// Refuses to confirm before `serve` has run, if that would give up the keys that a relay or a broker may hold.
fn require_no_copy_is_lost(state: &State) -> Result<(), Failure> {
    let Some(recovery) = state.recovery() else { return Ok(()) };
    let holders = names(&Vec::from_iter(recovery.unasked_copy_holders()));
    if holders.is_empty() {
        return Ok(());
    }
    let cause = format!("{} may hold keys that the backup lacks, and none has been heard from", or_dash(holders));
    Err(Failure::new(Exit::BadInput, cause)
        .help("start `sealbus serve`, and confirm once `sealbus recover` has heard from one of them")
        .help("or add --discard, and events under those keys can never be read"))
}

fn describe(recovery: &RecoveryStatus<'_>) -> String {
    let cause = if recovery.is_restore { "restored from a backup" } else { "found to be rolled back" };
    let keys = match recovery.copy_made_at {
        Some(time) => format!("brought back as of {}", when(time)),
        None => "no node has brought later ones; events under keys that are lost will stay closed".into(),
    };
    let unknown = match recovery.unknown_nodes.is_empty() {
        true => String::new(),
        false => format!(
            "joined later     {}; these keep their access until the confirmation, and must then be invited again\n",
            or_dash(recovery.unknown_nodes)
        ),
    };
    format!(
        "authority        {cause} at {}\nkeys and grants  {keys}\nheard from       {}\nnot heard from   {}\n{unknown}",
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
        let row = |who: String, grant: &Grant| {
            [who, grant.action.to_string(), stream.clone(), View::new(vec![grant.scope.clone()]).to_string()]
        };
        let held =
            |member: Member<'_>| Some(row(member.name.seen_from(state.domain()), &*state.as_held_by(member, &grant)?));
        let mut holders: Vec<_> = state.members_with(&grant.who).filter_map(held).collect();
        if holders.is_empty() {
            holders.push(row(grant.who.seen_from(state.domain()), &grant));
        }
        rows.extend(holders);
    }
    let operators = state.members().filter(|node| node.profile.is_operator);
    rows.extend(operators.map(|node| [node.name.local(), "operate", "-", "any policy command"].map(String::from)));
    // Another domain says only whom its grants are for.
    for (who, stream) in state.grants_from_abroad() {
        let row = |member: Member<'_>| {
            let name = member.name.seen_from(state.domain());
            [name, "use".into(), stream.to_string(), format!("what {} grants", stream.domain())]
        };
        rows.extend(state.members_with(who).map(row));
    }
    let json = |[member, action, stream, view]: &[String; 4]| json!({ "member": member, "action": action, "stream": stream, "view": view });
    (rows.iter().map(json).collect(), rows.into_iter().collect())
}

fn names(nodes: &[&Node]) -> BTreeSet<String> {
    nodes.iter().map(|node| label(node)).collect()
}
