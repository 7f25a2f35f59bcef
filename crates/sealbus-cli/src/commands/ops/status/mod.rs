//! `status`: shows a node's own state, or in an authority's home the whole domain's.

mod authority;
mod node;

use sealbus_node::{Agent, Home};
use sealbus_proto::pad::ParentLink;
use sealbus_server::authority::Authority;
use serde_json::Value;

use crate::commands::shared::describe::logs::describe_spools;
use crate::commands::shared::describe::mesh;
use crate::failure::Failure;
use crate::report::{self, counted};

pub(crate) async fn run(home: &Home, clear_alarms: bool, as_json: bool) -> Result<(), Failure> {
    let print = |(json, sections): (Value, Vec<String>)| {
        let shown: Vec<String> = sections.into_iter().filter(|section| !section.is_empty()).collect();
        report::print(as_json, &json, &shown.join("\n"))
    };
    if !clear_alarms && !Authority::is_in(home) {
        let agent = Agent::start(home.clone()).await?;
        let ((mut json, mut sections), (peers, tables)) =
            (node::describe(&agent, &ParentLink::new(home.pad()?)), mesh::of_member(&agent).await);
        let (snapshot, domain) = (agent.snapshot(), agent.identity().name.domain());
        let granted = |id| snapshot.stream(id).filter(|access| access.publish.is_some());
        let (spools, waiting) = describe_spools(home, |id| Some(granted(id)?.stream.name.seen_from(domain)))?;
        (json["mesh"], json["spools"]) = (peers, spools);
        sections.extend([tables, waiting]);
        return print((json, sections));
    }
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    let (mut json, mut sections) = authority::describe(&authority, &state).await?;
    let (spools, waiting) = describe_spools(home, |id| Some(state.stream(id)?.name.local().into()))?;
    json["spools"] = spools;
    sections.push(waiting);
    print((json, sections))?;
    if clear_alarms {
        authority.change_infallible(|draft| draft.clear_alarms(&state)).await?;
        let (lasting, cleared): (Vec<_>, Vec<_>) = state.alarms().partition(|(_, alarm)| alarm.cause.ends_by_itself());
        say!("cleared {}", counted(cleared.len() as u64, "alarm"));
        if !lasting.is_empty() {
            say!("note: an alarm about a disk or a missing copy lasts until its cause has passed");
        }
    }
    Ok(())
}
