//! Reading a module's files, and reading and writing approvals and their keys.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use sealbus_crypto::module::{ApprovalKey, ModuleSummary, Package, Parameters, SignedPackage};
use sealbus_net::files;
use sealbus_node::Home;
use sealbus_proto::wire::stored::Stored;
use sealbus_server::authority::APPROVAL_KEY;
use sealbus_wasm::Policy;
use serde::{Deserialize, Serialize};

use crate::args::ModuleFiles;
use crate::commands::shared::modules::{GUIDE, refusal, rehearse, within_limit};
use crate::failure::{Exit, Failure};

const MAX_RECORD_BYTES: usize = 64 << 10;

/// A module that has passed its tests, with its approval. The key that signed that stays with the caller.
#[derive(Serialize, Deserialize)]
pub(crate) struct ApprovedModule {
    pub(super) signed_package: SignedPackage,
    /// The name of the file that held the approval, or its key.
    pub(super) source: String,
}

impl ApprovedModule {
    /// Reads and tests a module. It is approved with `key`, or else by the file beside it, or else with the home's key.
    pub(crate) async fn read(home: &Home, files: &ModuleFiles, key: Option<&Path>) -> Result<Self, Failure> {
        let on_disk = ModuleOnDisk::read(files).await?;
        on_disk.vet().await?;
        let (beside, in_home) = (on_disk.approval_path(), home.path().join(APPROVAL_KEY));
        let (approval, source) = match key {
            None if beside.exists() => (read_record(&beside)?, beside.as_path()),
            None if !in_home.exists() => {
                let code = on_disk.code.display();
                let cause = format!("{code} is not approved, and this home has no approval key");
                return Err(Failure::new(Exit::BadInput, cause).help(format!(
                    "where the key is kept, run `sealbus module approve {code} --key KEY`, and bring {} here",
                    beside.display()
                )));
            }
            key => {
                let key = key.unwrap_or(&in_home);
                (read_record::<ApprovalKey>(key)?.approve(&on_disk.package.hash()), key)
            }
        };
        let source = source.display().to_string();
        Ok(Self { signed_package: SignedPackage { package: on_disk.package, approval }, source })
    }
}

/// A module that has been read from its files.
pub(super) struct ModuleOnDisk {
    pub(super) package: Package,
    /// The path of its code.
    pub(super) code: PathBuf,
}

impl ModuleOnDisk {
    pub(super) async fn read(ModuleFiles { file, policy }: &ModuleFiles) -> Result<Self, Failure> {
        let is_policy = file.extension().is_some_and(|extension| extension == "toml");
        let code_path = if is_policy { file.with_extension("wasm") } else { file.clone() };
        let policy_path = policy.clone().unwrap_or_else(|| file.with_extension("toml"));
        let code = read(&code_path, Package::MAX_CODE_BYTES)?;
        let policy = match read(&policy_path, Package::MAX_POLICY_BYTES) {
            Ok(policy) => policy,
            Err(failure) => {
                // If the code is not a module at all, report that and not the missing policy.
                within_limit(code_path.display(), move || sealbus_wasm::check_code(&code)).await?;
                return Err(failure.help(format!("put the module's policy there, or name it with --policy; {GUIDE}")));
            }
        };
        let named = Policy::parse(&policy).map_err(|defect| refusal(policy_path.display(), &defect))?.key_generator;
        let generator =
            named.map(|name| read(&policy_path.with_file_name(name), Package::MAX_CODE_BYTES)).transpose()?;
        let key_generator = generator.filter(|generator| *generator != code).unwrap_or_default();
        let package = Package { policy: policy.into(), code: code.into(), key_generator: key_generator.into() };
        Ok(Self { package, code: code_path })
    }

    /// Tests the module in the sandbox, with its default parameters.
    pub(super) async fn vet(&self) -> Result<ModuleSummary, Failure> {
        rehearse(self.code.display(), self.package.clone(), Parameters::default()).await
    }

    pub(super) fn approval_path(&self) -> PathBuf {
        self.code.with_extension("approval")
    }
}

pub(super) fn read_record<T: Stored>(path: &Path) -> Result<T, Failure> {
    T::from_stored(&read(path, MAX_RECORD_BYTES)?).map_err(|error| cannot("read", path, error))
}

/// Writes a new file that only its owner can read. It never replaces one.
pub(super) fn create_record(path: &Path, record: &impl Stored) -> Result<(), Failure> {
    let written = files::private().create_new(true).open(path).and_then(|mut file| {
        file.write_all(&record.to_stored())?;
        file.sync_all()
    });
    written.map_err(|error| cannot("create", path, error).help("name a new file; a key is never overwritten"))
}

/// Reads one byte more than `limit`, so that whatever checks the size can refuse it.
fn read(path: &Path, limit: usize) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| cannot("read", path, error))
}

fn cannot(action: &str, path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::new(Exit::BadInput, format!("cannot {action} {}: {cause}", path.display()))
}
