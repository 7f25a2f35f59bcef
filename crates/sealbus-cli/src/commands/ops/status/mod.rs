//! `status`: shows a node's own state, or in an authority's home the whole domain's.

mod authority;
mod node;

use sealbus_node::Agent;
use sealbus_proto::pad::ParentLink;
use sealbus_server::authority::Authority;
use serde_json::Value;

use crate::caller::{self, messages::Question};
use crate::commands::shared::describe::logs::{WaitingSpool, describe_spools, waiting_spools};
use crate::commands::shared::describe::mesh;
use crate::failure::Failure;
use crate::report::{self, counted};

/// `status` in the home of a member, a relay or a broker.
pub(crate) async fn of_node(agent: &Agent, as_json: bool) -> Result<(), Failure> {
    let home = agent.home();
    let ((mut json, mut sections), (peers, tables)) =
        (node::describe(agent, &ParentLink::new(home.pad()?)), mesh::of_member(agent).await);
    let (snapshot, domain) = (agent.snapshot(), agent.identity().name.domain());
    let granted = |id| snapshot.stream(id).filter(|access| access.publish.is_some());
    let (spools, waiting) =
        describe_spools(waiting_spools(home), |id| Some(granted(id)?.stream.name.seen_from(domain)));
    (json["mesh"], json["spools"]) = (peers, spools);
    sections.extend([tables, waiting]);
    print(as_json, &json, sections)
}

/// `status` in an authority's home, which has these spools.
pub(crate) async fn of_domain(
    authority: &Authority,
    spools: Vec<WaitingSpool>,
    clear_alarms: bool,
    as_json: bool,
) -> Result<(), Failure> {
    let state = authority.state().await?;
    let (mut json, mut sections) = authority::describe(authority, &state).await?;
    let (spools, waiting) = describe_spools(spools, |id| Some(state.stream(id)?.name.local().into()));
    json["spools"] = spools;
    sections.push(waiting);
    print(as_json, &json, sections)?;
    if clear_alarms {
        // No alarm is forgotten unless it could be shown.
        caller::ask(Question::Shown).await?;
        authority.change_infallible(|draft| draft.clear_alarms(&state)).await?;
        let (lasting, cleared): (Vec<_>, Vec<_>) = state.alarms().partition(|(_, alarm)| alarm.cause.ends_by_itself());
        say!("cleared {}", counted(cleared.len() as u64, "alarm"));
        if !lasting.is_empty() {
            say!("note: an alarm about a disk or a missing copy lasts until its cause has passed");
        }
    }
    Ok(())
}

fn print(as_json: bool, json: &Value, sections: Vec<String>) -> Result<(), Failure> {
    let shown: Vec<String> = sections.into_iter().filter(|section| !section.is_empty()).collect();
    report::print(as_json, json, &shown.join("\n"))
}
