//! `module`: adds, approves, lists and bans security modules.

mod files;

use std::path::{Path, PathBuf};

pub(crate) use files::ApprovedModule;
use files::ModuleOnDisk;
use sealbus_authority::{PolicyError, State};
use sealbus_crypto::module::{ApprovalKey, Kind, ModuleId};
use sealbus_crypto::stack::Catalogue;
use sealbus_crypto::{Digest, SystemEntropy, builtin};
use sealbus_node::Home;
use sealbus_proto::wire::stored::Stored;
use sealbus_server::authority::{APPROVAL_KEY, Authority};
use sealbus_wasm::Policy;
use serde_json::{Value, json};

use crate::args::ModuleFiles;
use crate::commands::shared::modules::refusal;
use crate::failure::{Exit, Failure};
use crate::report::{self, or_dash, table};

/// Adds a module. Its caller has tested it, and its approval vouches for that.
pub(crate) async fn add(authority: &Authority, module: ApprovedModule, as_json: bool) -> Result<(), Failure> {
    let ApprovedModule { signed_package, source } = module;
    let package = &signed_package.package;
    let policy = Policy::parse(&package.policy).map_err(|defect| refusal("the module", &defect))?;
    let (summary, hash) = (policy.summary(), package.hash());
    let committed = authority.change(|draft| draft.add_module(&signed_package, &summary)).await?.map_err(
        |refused| match refused {
            PolicyError::Unapproved(_) => Failure::from(refused).note(format!("the signature came from {source}")),
            _ => refused.into(),
        },
    )?;
    let (state, name) = (&committed.after, &summary.name);
    let what = if committed.outcome { "added" } else { "the domain already has" };
    say!("{what} {name}, version {} ({}), with the hash {hash}", summary.version, summary.kind);
    let older =
        state.modules().filter(|(_, module)| module.summary.name == *name && module.summary.version < summary.version);
    let older: Vec<ModuleId> = older.map(|(hash, _)| ModuleId::Added(hash)).collect();
    let users: Vec<String> = older.iter().flat_map(|module| users_of(state, module)).collect();
    if !users.is_empty() {
        say!("note: an earlier version stays in use until the stack or link is set again: {}", or_dash(users));
    }
    report::print(as_json, &ModuleRow::added(state, hash).map(|entry| entry.json(state)).unwrap_or_default(), "")
}

pub(crate) async fn approve(files: ModuleFiles, key: &Path) -> Result<(), Failure> {
    let key: ApprovalKey = files::read_record(key)?;
    let on_disk = ModuleOnDisk::read(&files).await?;
    let (summary, hash, out) = (on_disk.vet().await?, on_disk.package.hash(), on_disk.approval_path());
    sealbus_net::files::replace(&out, &key.approve(&hash).to_stored())
        .map_err(|error| Failure::new(Exit::Other, format!("cannot write {}: {error}", out.display())))?;
    say!("approved {}, version {}, with the hash {hash}", summary.name, summary.version);
    say!(
        "next, in the authority's home, with {} beside it: sealbus module add {}",
        out.display(),
        on_disk.code.display()
    );
    Ok(())
}

pub(crate) fn keygen(file: &Path) -> Result<(), Failure> {
    let key = ApprovalKey::generate(&mut SystemEntropy);
    files::create_record(file, &key)?;
    say!("wrote the secret key {}. Its fingerprint, for `sealbus init --approver`, is:", file.display());
    report::print(false, &Value::Null, &format!("{}\n", key.approver().0))
}

/// Replaces the approval key. It signs with both keys, which never go to a server, so it opens the database itself.
pub(crate) async fn rekey(home: &Home, new: &Path, key: Option<PathBuf>) -> Result<(), Failure> {
    let authority = Authority::open(home).await?;
    let old = key.unwrap_or_else(|| home.path().join(APPROVAL_KEY));
    let present: ApprovalKey =
        files::read_record(&old).map_err(|failure| failure.help("name the present key with --key"))?;
    let next: ApprovalKey = files::read_record(new)?;
    if next == present {
        return Err(Failure::new(Exit::BadInput, "the new key is the same as the old")
            .help("make one with: sealbus module keygen FILE"));
    }
    authority.change(|draft| draft.replace_approver(&present, &next)).await??;
    say!("the approval key is now {}, and has signed every module that is not banned", next.approver().0);
    say!("{} approves nothing any more, and can be deleted", old.display());
    Ok(())
}

pub(crate) async fn set_banned(authority: &Authority, module: String, is_banned: bool) -> Result<(), Failure> {
    let committed = authority.change(|draft| draft.set_banned(&module.to_ascii_lowercase(), is_banned)).await??;
    for (module, name) in &committed.outcome {
        let hash = if let ModuleId::Added(hash) = module { format!(" ({hash:.12})") } else { String::new() };
        match (committed.before.is_banned(module), is_banned) {
            (_, true) => say!("banned {name}{hash}"),
            (true, false) => say!("lifted the ban on {name}{hash}"),
            (false, false) => say!("{name}{hash} was not banned"),
        }
        if is_banned && committed.after.links_using(module).next().is_some() {
            say!("warning: links still use {name}; replace it there with: sealbus pad remodule '*' MODULE");
        }
        if is_banned && committed.after.settings().root.certificate.algorithm.to_string() == *name {
            say!("warning: certificates still use {name}; replace it there with: sealbus root rotate --algorithm NAME");
        }
    }
    if is_banned {
        say!(
            "note: retained events that were sealed with it cannot be opened unless you run: \
             sealbus module unban {module}"
        );
    }
    Ok(())
}

pub(crate) async fn list(authority: &Authority, as_json: bool) -> Result<(), Failure> {
    let state = authority.state().await?;
    let mut added: Vec<ModuleRow<'_>> =
        state.modules().filter_map(|(hash, _)| ModuleRow::added(&state, hash)).collect();
    added.sort_by_key(|entry| (entry.name, entry.version));
    let entries: Vec<ModuleRow<'_>> = builtin::ALL.iter().map(ModuleRow::built_in).chain(added).collect();
    let header = ["MODULE", "KIND", "ORIGIN", "HASH", "STANDING", "PARAMETERS", "USED BY"];
    let json = entries.iter().map(|entry| entry.json(&state)).collect();
    report::print(as_json, &json, &table(header, entries.iter().map(|entry| entry.row(&state))))
}

fn users_of(state: &State, module: &ModuleId) -> Vec<String> {
    let links = Some(state.links_using(module).count() as u64).filter(|count| *count > 0);
    let streams = state.streams_using(module).map(|stream| stream.name.local().to_owned());
    streams.chain(links.map(|count| report::counted(count, "link"))).collect()
}

/// A module as it is listed, whether built in or added.
struct ModuleRow<'a> {
    name: &'a str,
    kind: Kind,
    description: &'a str,
    parameters: Vec<&'a str>,
    is_legacy: bool,
    /// `None` for a built-in module, as is `hash`.
    version: Option<u32>,
    hash: Option<Digest>,
}

impl<'a> ModuleRow<'a> {
    fn built_in(module: &'a builtin::BuiltIn) -> Self {
        let (name, kind, description, parameters) =
            (module.name, module.kind, module.description, module.parameters.into());
        Self { name, kind, description, parameters, is_legacy: false, version: None, hash: None }
    }

    fn added(state: &'a State, hash: Digest) -> Option<Self> {
        let summary = &state.module(&hash)?.summary;
        Some(Self {
            name: &summary.name,
            kind: summary.kind,
            description: &summary.description,
            parameters: summary.parameters.iter().map(String::as_str).collect(),
            is_legacy: summary.is_legacy,
            version: Some(summary.version),
            hash: Some(hash),
        })
    }

    fn id(&self) -> ModuleId {
        self.hash.map_or_else(|| ModuleId::BuiltIn(self.name.into()), ModuleId::Added)
    }

    fn status(&self, state: &State) -> &'static str {
        match self.hash {
            _ if state.is_banned(&self.id()) => "banned",
            Some(hash) if !state.is_approved(&hash) => "unapproved",
            Some(hash) if state.added(self.name).is_some_and(|(newest, _)| newest != hash) => "superseded",
            _ if self.is_legacy => "legacy",
            _ => "approved",
        }
    }

    fn row(&self, state: &State) -> [String; 7] {
        [
            self.name.into(),
            self.kind.to_string(),
            self.version.map_or("built-in".into(), |version| format!("added, v{version}")),
            or_dash(self.hash.map(|hash| format!("{hash:.12}"))),
            self.status(state).into(),
            or_dash(&self.parameters),
            or_dash(users_of(state, &self.id())),
        ]
    }

    fn json(&self, state: &State) -> Value {
        let id = self.id();
        json!({
            "name": self.name, "kind": self.kind, "origin": if self.hash.is_some() { "added" } else { "built-in" },
            "version": self.version, "hash": self.hash.map(|hash| hash.to_string()), "standing": self.status(state),
            "legacy": self.is_legacy, "description": self.description, "parameters": self.parameters,
            "streams": state.streams_using(&id).map(|stream| stream.name.local()).collect::<Vec<_>>(),
            "links": state.links_using(&id).map(|node| node.name.local()).collect::<Vec<_>>(),
        })
    }
}
