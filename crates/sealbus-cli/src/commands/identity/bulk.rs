//! `invite --from`: invites every name in a list.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sealbus_authority::{Draft, InviteRequest};
use sealbus_crypto::SystemEntropy;
use sealbus_formats::{bom, split_csv_line};
use sealbus_model::Domain;
use sealbus_net::{files, system_time};
use sealbus_proto::wire::enrol;
use sealbus_server::authority::Authority;

use super::request::invite_request;
use crate::args::{Invite, InviteKind};
use crate::commands::shared::effect::await_effect;
use crate::failure::{Exit, Failure};
use crate::report::{counted, or_dash, when};

/// The limit on the pads of one list, all of which are in memory at once. At the default size that is 65,536 names.
const MAX_PAD_BYTES: u64 = 1 << 30;
const MAX_LIST_BYTES: u64 = 64 << 20;
/// The limit on the pads of one transaction.
const PAD_BYTES_AT_ONCE: u64 = 16 << 20;

/// Checks the whole list, and only then invites those on it.
pub(super) async fn invite(authority: &Authority, flags: &Invite, list: &Path) -> Result<(), Failure> {
    if matches!(flags.kind, InviteKind::Authority | InviteKind::Peer) {
        return Err(Failure::new(
            Exit::BadInput,
            "authorities are invited one at a time, since each has a fingerprint to compare",
        ));
    }
    let state = authority.state().await?;
    let (lines, requests) = read(list, flags, state.domain())?;
    if let Some(taken) = requests.iter().map(|request| file_for(flags, request)).find(|file| file.exists()) {
        return Err(Failure::new(Exit::BadInput, format!("{} exists", taken.display()))
            .help("name a new folder with --out; no invite is ever overwritten"));
    }
    Draft::new(&state, system_time(), &mut SystemEntropy).invite_all(&requests).map_err(
        |(index, refused)| match index {
            Some(index) => Failure::from(refused).at(place(list, lines[index])).note("nobody was invited"),
            None => refused.into(),
        },
    )?;
    let out = flags.out.display();
    files::create_folder(&flags.out)
        .map_err(|error| Failure::new(Exit::BadInput, format!("cannot create {out}: {error}")))?;

    let (mut done, mut last) = (0, None);
    for group in requests.chunks((PAD_BYTES_AT_ONCE / flags.pad) as usize) {
        let work = async {
            let committed = authority.change(|draft| draft.invite_all(group).map_err(|(_, refused)| refused)).await??;
            write(flags, group, &committed.outcome).map_err(|error| Failure::from(error).at(&out))?;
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
    let voided = requests.iter().filter(|request| state.node_named(&request.name).is_some());
    match voided.count() {
        0 => {}
        count => say!("this replaces {}", counted(count as u64, "earlier invite")),
    }
    await_effect(authority, &last).await
}

/// Reads the list. Returns the line number of each request, and the requests.
fn read(list: &Path, flags: &Invite, domain: &Domain) -> Result<(Vec<usize>, Vec<InviteRequest>), Failure> {
    let (mut text, bad) = (String::new(), |problem: String| Failure::new(Exit::BadInput, problem));
    let open = || {
        Ok::<Box<dyn Read>, io::Error>(if list == Path::new("-") {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(list)?)
        })
    };
    let length = open().and_then(|input| input.take(MAX_LIST_BYTES).read_to_string(&mut text));
    let length = length.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => bad(format!("{} is not UTF-8", list.display())).help("save it as UTF-8"),
        _ => bad(format!("cannot read {}: {error}", list.display())),
    })?;
    let (mut seen, mut found) = (BTreeMap::new(), (Vec::new(), Vec::new()));
    for (number, line) in (1..).zip(bom::trim(&text).replace("\r\n", "\n").split(['\r', '\n'])) {
        let words = words_of(&without_comment(line))
            .map_err(|cause| bad(cause.into()).at(place(list, number)).help("close the quote, or remove it"))?;
        let Some((name, roles)) = words.split_first() else { continue };
        if seen.is_empty() && is_header(name, roles) {
            continue;
        }
        let request = invite_request(flags, name, roles, domain).map_err(|failure| failure.at(place(list, number)))?;
        if let Some(first) = seen.insert(request.name.clone(), number) {
            return Err(bad(format!("{name} is also on line {first}")).at(place(list, number)));
        }
        found.extend([(number, request)]);
    }
    match seen.len() as u64 {
        0 => Err(bad(format!("{} names nobody", list.display())).help("write one name on each line")),
        count if count.saturating_mul(flags.pad) > MAX_PAD_BYTES || length as u64 == MAX_LIST_BYTES => {
            Err(bad(format!("a list has at most {} names with pads of this size", MAX_PAD_BYTES / flags.pad.max(1)))
                .help("split it"))
        }
        _ => Ok(found),
    }
}

/// The line up to its first `#`. A spreadsheet may have put that inside quotes, which are then closed.
fn without_comment(line: &str) -> String {
    match line.split_once('#') {
        Some((before, _)) if before.matches('"').count() % 2 == 1 => format!("{before}\""),
        Some((before, _)) => before.into(),
        None => line.into(),
    }
}

/// The name and the roles on one line, which is a row of CSV. One cell may list several roles.
///
/// Spaces part words only where nothing else does, so that a name with a space in it is refused and not split.
fn words_of(line: &str) -> Result<Vec<String>, &'static str> {
    let delimiters: &[char] = if line.contains([',', ';', '\t']) { &[',', ';', '\t'] } else { &[' '] };
    let cells = split_csv_line(&line.replace(delimiters, ","))?;
    let words = cells.iter().flat_map(|cell| cell.split(',')).map(|word| word.trim_matches([' ', '"']));
    Ok(words.filter(|word| !word.is_empty()).map(String::from).collect())
}

/// Whether a line names the columns, or is Excel's `sep=` line, which names the delimiter.
fn is_header(first: &str, rest: &[String]) -> bool {
    let is_among = |word: &str, headings: [&str; 2]| headings.iter().any(|heading| word.eq_ignore_ascii_case(heading));
    is_among(first, ["name", "sep="]) || rest.iter().any(|word| is_among(word, ["role", "roles"]))
}

fn write(flags: &Invite, requests: &[InviteRequest], invites: &[enrol::Invite]) -> io::Result<()> {
    for (request, invite) in requests.iter().zip(invites) {
        files::private().create_new(true).open(file_for(flags, request))?.write_all(invite.to_text().as_bytes())?;
    }
    // The files are synced after all are written, so that the disk can take them together.
    requests.iter().try_for_each(|request| File::open(file_for(flags, request))?.sync_all())
}

fn file_for(flags: &Invite, request: &InviteRequest) -> PathBuf {
    flags.out.join(format!("{}.invite", request.name.local()))
}

fn place(list: &Path, line: usize) -> String {
    format!("{}, line {line}", list.display())
}
