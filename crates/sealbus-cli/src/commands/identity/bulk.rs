//! `invite --from`: invites every name in a list.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sealbus_authority::{Draft, InviteRequest};
use sealbus_crypto::SystemEntropy;
use sealbus_model::Domain;
use sealbus_net::system_time;
use sealbus_server::authority::Authority;

use super::list::{Row, rows};
use super::request::invite_request;
use crate::args::{Invite, InviteKind};
use crate::caller::{self, invites::InviteStep, messages::Question};
use crate::commands::shared::effect::await_effect;
use crate::failure::{Exit, Failure};
use crate::report::{counted, or_dash, when};

/// The limit on the pads of one list, all of which are in memory at once. At the default size that is 65,536 names.
const MAX_PAD_BYTES: u64 = 1 << 30;
const MAX_LIST_BYTES: u64 = 64 << 20;
/// The limit on the pads of one transaction.
const PAD_BYTES_AT_ONCE: u64 = 2 << 20;

/// Checks the whole list, and only then invites those on it.
pub(super) async fn invite(authority: &Authority, flags: &Invite, list: &Path, text: &str) -> Result<(), Failure> {
    if matches!(flags.kind, InviteKind::Authority | InviteKind::Peer) {
        return Err(Failure::new(
            Exit::BadInput,
            "authorities are invited one at a time, since each has a fingerprint to compare",
        ));
    }
    let state = authority.state().await?;
    let (lines, requests) = parse(list, text, flags, state.domain())?;
    let names = requests.iter().map(|request| request.name.clone()).collect();
    caller::ask(Question::Invite(InviteStep::CheckFolder(names))).await?;
    Draft::new(&state, system_time(), &mut SystemEntropy)
        .check_invites(&requests)
        .map_err(|(index, refused)| Failure::from(refused).at(place(list, lines[index])).note("nobody was invited"))?;
    let out = flags.out.display();
    caller::ask(Question::Invite(InviteStep::CreateFolder)).await?;

    let (mut done, mut last) = (0, None);
    for group in requests.chunks((PAD_BYTES_AT_ONCE / flags.pad) as usize) {
        let work = async {
            let committed = authority.change(|draft| draft.invite_all(group)).await??;
            caller::ask(Question::Invite(InviteStep::WriteFolder(committed.outcome.clone()))).await?;
            Ok(committed)
        };
        let rest = match done {
            0 => "invite them all again, into a new folder".into(),
            _ => format!(
                "those before line {} have their invites; invite the rest again, into a new folder",
                lines[done]
            ),
        };
        last = Some(work.await.map_err(|failure: Failure| failure.note(rest))?);
        done += group.len();
    }
    let Some(last) = last else { return Ok(()) };
    let (invited, expiry) = (counted(done as u64, &requests[0].kind.to_string()), when(last.outcome[0].expires_at));
    say!("invited {invited}. Each file in {out} is secret, works once, and expires at {expiry}");
    let mut holders = BTreeMap::<String, u64>::new();
    for role in requests.iter().flat_map(|request| &request.roles) {
        *holders.entry(role.seen_from(state.domain())).or_default() += 1;
    }
    say!("roles: {}", or_dash(holders.iter().map(|(role, count)| format!("{role} ({count})"))));
    let keys = BTreeSet::from_iter(requests.iter().flat_map(|request| request.profile.attributes.keys()));
    (!keys.is_empty()).then(|| say!("attributes: {}", or_dash(keys)));
    let voided = requests.iter().filter(|request| state.node_named(&request.name).is_some());
    match voided.count() {
        0 => {}
        count => say!("this replaces {}", counted(count as u64, "earlier invite")),
    }
    await_effect(authority, &last).await
}

/// Reads a list from its file, or from standard input.
pub(crate) fn text_of(list: &Path) -> Result<String, Failure> {
    let (mut text, bad) = (String::new(), |problem: String| Failure::new(Exit::BadInput, problem));
    let open = || {
        Ok::<Box<dyn Read>, io::Error>(if list == Path::new("-") {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(list)?)
        })
    };
    open().and_then(|input| input.take(MAX_LIST_BYTES).read_to_string(&mut text)).map_err(|error| {
        match error.kind() {
            io::ErrorKind::InvalidData => bad(format!("{} is not UTF-8", list.display())).help("save it as UTF-8"),
            _ => bad(format!("cannot read {}: {error}", list.display())),
        }
    })?;
    Ok(text)
}

/// Returns the line number of each request in the list's `text`, and the requests.
fn parse(
    list: &Path,
    text: &str,
    flags: &Invite,
    domain: &Domain,
) -> Result<(Vec<usize>, Vec<InviteRequest>), Failure> {
    let bad = |problem: String| Failure::new(Exit::BadInput, problem);
    let (mut seen, mut found) = (BTreeMap::new(), (Vec::new(), Vec::new()));
    for row in rows(text) {
        let (number, Row { name, roles, attributes }) = row.map_err(|(line, failure)| failure.at(place(list, line)))?;
        let request = invite_request(flags, &name, (&roles, attributes), domain)
            .map_err(|failure| failure.at(place(list, number)))?;
        if let Some(first) = seen.insert(request.name.clone(), number) {
            return Err(bad(format!("{name} is also on line {first}")).at(place(list, number)));
        }
        found.extend([(number, request)]);
    }
    match seen.len() as u64 {
        0 => Err(bad(format!("{} names nobody", list.display())).help("write one name on each line")),
        count if count.saturating_mul(flags.pad) > MAX_PAD_BYTES || text.len() as u64 >= MAX_LIST_BYTES => {
            Err(bad(format!("a list has at most {} names with pads of this size", MAX_PAD_BYTES / flags.pad.max(1)))
                .help("split it"))
        }
        _ => Ok(found),
    }
}

fn place(list: &Path, line: usize) -> String {
    format!("{}, line {line}", list.display())
}
