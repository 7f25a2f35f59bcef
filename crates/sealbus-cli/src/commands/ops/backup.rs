//! `backup` and `restore`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use sealbus_authority::{Enrolment, Node, State};
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::backup::{BackupKey, SealedBackup};
use sealbus_model::Time;
use sealbus_net::{files, system_time};
use sealbus_node::Home;
use sealbus_proto::wire::stored::Stored;
use sealbus_server::authority::{Authority, Committed};
use serde_json::json;

use crate::args::{Backup, Restore};
use crate::caller;
use crate::caller::exchange::Operator;
use crate::failure::{Exit, Failure};
use crate::report::{self, counted, or_dash, when};

/// The most names in one line of a report.
const MAX_NAMED: usize = 50;

pub(crate) async fn back_up(home: &Home, flags: Backup) -> Result<(), Failure> {
    if !Authority::is_in(home) {
        return fetch(Operator::connect(home).await?, flags).await;
    }
    let authority = Authority::open(home).await?;
    let (mut file, mut made) = (create(&flags.file)?, vec![&*flags.file]);
    let written = async {
        let key = flags.new_key.as_deref().map(|path| (path, BackupKey::generate(&mut SystemEntropy)));
        if let Some((path, key)) = &key {
            write(&mut create(path).inspect(|_| made.push(path))?, path, key)?;
        }
        let lock = key.map(|(_, key)| key.lock());
        let (sealed, made_at) = authority.back_up(lock.as_ref()).await?;
        Ok::<_, Failure>((write(&mut file, &flags.file, &sealed)?, made_at, lock))
    };
    let (bytes, made_at, lock) =
        written.await.inspect_err(|_| made.iter().for_each(|path| _ = fs::remove_file(path)))?;
    let Committed { before, after: state, .. } =
        authority.change_infallible(|draft| draft.note_backup(made_at, lock.as_ref())).await?;
    say!("backed up {} to {}, in {}", state.domain(), flags.file.display(), counted(bytes as u64, "byte"));
    if let Some(key) = &flags.new_key {
        say!(
            "note: only {} opens it, and later backups. Move that file off this machine, and keep it secret",
            key.display()
        );
        if before.backup_sealing_key().is_some() {
            say!("warning: earlier backups need the earlier key, and no longer recover what changed after them");
        }
    }
    note_events(&state);
    let is_inside = |path: &&Path| {
        fs::canonicalize(home.path()).is_ok_and(|home| fs::canonicalize(path).is_ok_and(|at| at.starts_with(home)))
    };
    for path in [&*flags.file].into_iter().chain(flags.new_key.as_deref()).filter(is_inside) {
        say!("warning: {} is inside the home, and would be lost with it", path.display());
    }
    print(&flags, made_at, bytes)
}

/// `backup` from an operator's home. Whoever has the backup key can read every stream, so no operator makes one.
async fn fetch(operator: Operator, flags: Backup) -> Result<(), Failure> {
    if flags.new_key.is_some() {
        return Err(Failure::new(Exit::Denied, "an operator makes no backup key, since that would open every stream")
            .help(
                "run this once in the authority's home; an operator can then make later backups, without --new-key",
            ));
    }
    let mut file = create(&flags.file)?;
    let written = async {
        let mut exchange = operator.fetch().await?;
        let (sealed, made_at): (SealedBackup, Time) = exchange.expect().await?;
        Ok::<_, Failure>((write(&mut file, &flags.file, &sealed)?, made_at, exchange))
    };
    let (bytes, made_at, exchange) = written.await.inspect_err(|_| _ = fs::remove_file(&flags.file))?;
    exchange.finish().await?;
    say!("backed up the domain to {}, in {}", flags.file.display(), counted(bytes as u64, "byte"));
    print(&flags, made_at, bytes)
}

/// Sends an operator a backup, and records it once the operator has written it.
pub(crate) async fn send(authority: &Authority) -> Result<(), Failure> {
    let (sealed, made_at) = authority.back_up(None).await?;
    caller::send(&(sealed, made_at)).await?;
    note_events(&authority.change_infallible(|draft| draft.note_backup(made_at, None)).await?.after);
    Ok(())
}

fn note_events(state: &State) {
    if state.streams().any(|stream| stream.relay.and_then(|id| state.node(id)).is_some_and(Node::is_built_in_relay)) {
        say!("note: it holds no events. Those on the built-in relay would be lost with the authority's home");
    }
}

fn print(flags: &Backup, made_at: Time, bytes: usize) -> Result<(), Failure> {
    let json = json!({ "file": flags.file.to_string_lossy(), "made_at": made_at.to_string(), "bytes": bytes });
    report::print(flags.json.json, &json, "")
}

pub(crate) async fn restore(home: &Home, flags: Restore) -> Result<(), Failure> {
    let (sealed, key) =
        (read::<SealedBackup>(&flags.file, "a backup")?, read::<BackupKey>(&flags.key, "a backup key")?);
    let Committed { outcome: made_at, before, after } = Authority::restore(home, &sealed, key).await?;
    let is_own = |node: &&Node| !node.is_admin() && !node.is_built_in_relay();
    let returning = names(after.linked_nodes().filter(is_own));
    let voided = names(before.nodes().filter(|node| was_open(node, made_at)));
    let text = describe(&after, made_at, &returning, &voided);
    let json = json!({ "domain": after.domain(), "made_at": made_at.to_string(), "nodes": returning, "voided_invites": voided });
    if flags.json.json {
        say!("{}", text.trim_end());
    }
    report::print(flags.json.json, &json, &text)
}

/// Whether the node had an invite that could still be used at that time.
fn was_open(node: &Node, at: Time) -> bool {
    node.revoked_at.is_none() && matches!(node.enrolment, Enrolment::Invited { expires_at, .. } if at < expires_at)
}

fn names<'a>(nodes: impl Iterator<Item = &'a Node>) -> Vec<&'a str> {
    let mut names: Vec<&str> = nodes.map(|node| node.name.local()).collect();
    names.sort_unstable();
    names.dedup();
    names
}

fn describe(state: &State, made_at: Time, returning: &[&str], voided: &[&str]) -> String {
    let list = |names: &[&str]| match names.split_at_checked(MAX_NAMED) {
        Some((some, rest @ [_, ..])) => {
            format!("{} and {} more; `sealbus members` lists them", or_dash(some), rest.len())
        }
        _ => or_dash(names),
    };
    let (domain, time, address) = (state.domain(), when(made_at), state.settings().address());
    let (grants, returning, voided) = (state.grants(system_time()).count(), list(returning), list(voided));
    format!(
        "restored {domain} as it was at {time}
  nodes, which need no new invite:  {returning}
  invites that are now void:        {voided}
  grants:                           {grants}, which `sealbus grants` lists

The backup lacks all that happened since: revocations, grants, keys, enrolments and the audit log's entries.
The authority is now in recovery, and hands out no key until you confirm.

1. Start `sealbus serve` where nodes will find it, at {address}. They bring back what was revoked since.
2. Read `sealbus recover`, and revoke whoever it lists that should have no access.
3. Run `sealbus recover --confirm`.

The lost authority must never run again.
"
    )
}

/// Writes and syncs a record, and returns its size.
fn write(file: &mut File, path: &Path, record: &impl Stored) -> Result<usize, Failure> {
    let stored = record.to_stored();
    file.write_all(&stored).and_then(|()| file.sync_all()).map_err(|error| cannot("write", path, error))?;
    Ok(stored.len())
}

fn create(path: &Path) -> Result<File, Failure> {
    let created = files::private().create_new(true).open(path);
    created.map_err(|error| cannot("create", path, error).help("name a new file; none is ever overwritten"))
}

fn read<T: Stored>(path: &Path, what: &str) -> Result<T, Failure> {
    let bytes = fs::read(path).map_err(|error| cannot("read", path, error))?;
    T::from_stored(&bytes)
        .map_err(|error| cannot("read", path, error).note(format!("it must be {what}, as `sealbus backup` wrote it")))
}

fn cannot(action: &str, path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::new(Exit::BadInput, format!("cannot {action} {}: {cause}", path.display()))
}
